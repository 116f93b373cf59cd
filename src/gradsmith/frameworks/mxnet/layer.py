"""`gs.mxnet.Layer`."""

import numbers
import weakref
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock, Parameter

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mxnet import backend, hybrid, tensors
from gradsmith.language.state import Buffer, Description
from gradsmith.runtime import layers
from gradsmith.runtime.op import Op

# The blocks whose cached graphs hold a layer's options. Kept apart, so that a copy of the layer has none.
_HOLDERS: "weakref.WeakKeyDictionary[Layer, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()
# The layers that are in a graph which gradsmith cannot rebuild.
_FROZEN: "weakref.WeakSet[Layer]" = weakref.WeakSet()


class Layer(HybridBlock):  # type: ignore[misc]
    """An op as a block. Keywords bind its inputs and options, and become attributes of the same names.

    Bind an input to a `gs.Param`, a `gs.Buffer` or a number. The inputs left over are the call's arguments.
    `prefix` and `params` are Gluon's.
    """

    # A pickle holds this name and the attributes `op`, `_axes` and `_unsaved`, so they all have to stay.
    __module__ = "gradsmith.mxnet"

    def __init__(self, op: Op[...], /, *, prefix: str | None = None, params: Any = None, **arguments: Any):
        super().__init__(prefix=prefix, params=params)
        self._axes: dict[str, int | None] = {}
        self._unsaved: list[str] = []
        state, plain, self._axes = layers.bindings(
            op, arguments, lambda name: name == "op" or name in vars(self) or hasattr(Layer, name), Parameter
        )
        for name, value in plain.items():
            if isinstance(value, Parameter):
                self._adopt(name, value)
            setattr(self, name, value)
        for name, description in state.items():
            setattr(self, name, self._parameter(name, description))
        self.op = op

    def _parameter(self, name: str, state: Description) -> Parameter:
        if state._dtype == "bfloat16":
            raise GradsmithError(
                f"`{name}` has the dtype bfloat16, and MXNet has no arithmetic for that.\n"
                f"Use float32 or float16."
            )
        if isinstance(state, Buffer) and not state._persistent:
            self._unsaved.append(name)
        # Gluon takes the shape () for unknown, or else cannot initialise it.
        value = np.atleast_1d(state._value)
        return self.params.get(
            name,
            shape=value.shape,
            dtype=state._dtype or "float32",
            init=mx.init.Constant(value),
            differentiable=not isinstance(state, Buffer),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        op = vars(self).get("op")
        if op is not None and (name == "op" or name in op._definition.signature.defaults):
            if name in self._reg_params and isinstance(value, numbers.Real):
                # Graphs read a parameter as they run, so nothing has to be rebuilt.
                parameter = self._reg_params[name]
                if parameter._data is None:
                    parameter.init = mx.init.Constant(float(value))
                else:
                    parameter.set_data(mx.nd.full(parameter.shape, value, dtype=parameter.dtype))
                return
            if name in self._options() and isinstance(value, Parameter) and value.grad_req != "null":
                # A graph could not tell, and would give it zeros.
                raise layers.learned_option(op.__name__, name)
            if not self._already_has(name, value):
                self._drop_graphs(name)
            if isinstance(value, Parameter):
                self._adopt(name, value)
            if layers.binds_input(self, name, value):
                self._axes.setdefault(name, None)
        elif op is not None and name == "_name":
            # Only `Block.load` sets this, as it gives a parent the graph from a file.
            _FROZEN.add(self)
        super().__setattr__(name, value)

    def _already_has(self, name: str, value: Any) -> bool:
        is_plain = isinstance(value, int | float | str | None)
        return is_plain and name in vars(self) and repr(value) == repr(vars(self)[name])

    def _drop_graphs(self, name: str) -> None:
        if self in _FROZEN:
            raise GradsmithError(
                f"`{name}` of `{self.op.__name__}` cannot change: this layer is part of a Symbol, or of a "
                f"loaded graph, that would keep the old value.\nMake a new layer, or bind a `gs.Buffer`."
            )
        for holder in _HOLDERS.pop(self, ()):
            holder._clear_cached_op()

    def _adopt(self, name: str, parameter: Parameter) -> None:
        """Registers a parameter. Gluon neither replaces one nor collects one that was made elsewhere."""
        old = self._reg_params.pop(name, None)
        if old is not None:
            self.params._params.pop(old.name, None)
        self.params._params[parameter.name] = parameter

    def forward(self, x: Any, *args: Any) -> Any:
        # `load_parameters` takes the place of `initialize`, and knows nothing of these.
        for name in self._unsaved:
            if self._reg_params[name]._data is None:
                self._reg_params[name].initialize(ctx=x.ctx if isinstance(x, mx.nd.NDArray) else None)
        return super().forward(x, *args)

    def hybrid_forward(self, F: Any, /, *args: Any, **parameters: Any) -> Any:
        definition, bound = self.op._definition, self._bound()
        given = layers.call_inputs(definition, bound, args, {})
        for name in (*bound, *self._options()):
            given[name] = self._tensor(name, parameters[name]) if name in parameters else getattr(self, name)
        layers.refuse_unread_tensors(self, given)
        axes = tuple((name, self._axis(name)) for name in bound if name in parameters)
        if F is mx.sym:
            self._note_graph()
        return backend.run_in_mode(definition, (), given, axes, is_symbolic=F is mx.sym)

    def _options(self) -> list[str]:
        return [name for name in self.op._definition.signature.options if name != layers.MODE]

    def _tensor(self, name: str, tensor: Any) -> Any:
        """A parameter as an operand. A buffer's gradient is stopped, or an export would learn it."""
        if isinstance(tensor, mx.sym.Symbol) and not self._reg_params[name]._differentiable:
            return mx.sym.stop_gradient(tensors.classic(tensor))
        return tensor

    def _bound(self) -> list[str]:
        """The inputs that were bound at construction, or have been given a parameter since."""
        return [
            name
            for name in self.op._definition.signature.inputs
            if name in self._axes or name in self._reg_params
        ]

    def _axis(self, name: str) -> int | None:
        shape, axis = self._reg_params[name].shape, self._axes.get(name)
        if shape is not None and (len(shape) != 1 or shape[0] == 1):
            return None
        if axis is None and shape is not None:
            # For its error, which a graph would give too late or not at all.
            layers.aligned_shape(self.op._definition, name, shape, axis, ())
        return axis

    def _note_graph(self) -> None:
        trace = hybrid.current()
        if trace is None:
            _FROZEN.add(self)
        else:
            _HOLDERS.setdefault(self, weakref.WeakSet()).add(trace.block)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """What `save_parameters` and `load_parameters` see."""
        unsaved = [self._reg_params[name] for name in self._unsaved]
        found = super()._collect_params_with_prefix(prefix)
        return {name: parameter for name, parameter in found.items() if parameter not in unsaved}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({layers.summary(self, self._bound(), self._kind_of)})"

    def _kind_of(self, name: str) -> str | None:
        if not isinstance(value := getattr(self, name), Parameter):
            return None
        return "Param" if value._differentiable else "Buffer"
