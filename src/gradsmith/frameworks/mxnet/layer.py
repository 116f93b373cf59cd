"""`gs.mxnet.Layer`."""

import numbers
import weakref
from typing import Any

import mxnet as mx
from mxnet.gluon import HybridBlock, Parameter

from gradsmith.errors import GradsmithError
from gradsmith.frameworks import layers
from gradsmith.frameworks.mxnet import calls, hybrid, tensors
from gradsmith.language.op import Op, definition_of
from gradsmith.language.state import Buffer, State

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
        definition_of(op, "A layer")
        self._axes: dict[str, int | None] = {}
        self._unsaved: list[str] = []
        state, plain, self._axes = layers.bindings(
            op, arguments, lambda name: name == "op" or name in vars(self) or hasattr(Layer, name)
        )
        for name, value in plain.items():
            setattr(self, name, value)
        for name, description in state.items():
            setattr(self, name, self._parameter(name, description))
        self.op = op

    def _parameter(self, name: str, state: State) -> Parameter:
        if state._dtype == "bfloat16":
            raise GradsmithError(
                f"`{name}` has the dtype bfloat16, and MXNet has no arithmetic for that.\nUse float32 or float16."
            )
        is_buffer = isinstance(state, Buffer)
        if isinstance(state, Buffer) and not state._persistent:
            self._unsaved.append(name)
        # Outside NumPy's shape semantics, () means unknown.
        value = state._value if state._value.ndim or mx.is_np_shape() else state._value.reshape(1)
        return self.params.get(
            name,
            shape=value.shape,
            dtype=state._dtype or "float32",
            init=mx.init.Constant(value if value.ndim else value.item()),
            differentiable=not is_buffer,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        op = vars(self).get("op")
        if op is not None and name in op._definition.signature.defaults:
            if name in self._reg_params and isinstance(value, numbers.Real):
                # Graphs read a parameter as they run, so nothing has to be rebuilt.
                parameter = self._reg_params[name]
                parameter.set_data(parameter.list_data()[0].detach().zeros_like() + value)
                return
            self._before_change(name, value)
        elif op is not None and name == "_name":
            # Only `Block.load` sets this, as it gives a parent the graph from a file.
            _FROZEN.add(self)
        super().__setattr__(name, value)

    def _before_change(self, name: str, value: Any) -> None:
        if (
            name in vars(self)
            and type(value) is type(vars(self)[name])
            and (value == vars(self)[name]) is True
        ):
            if not isinstance(value, Parameter):
                return
        if self in _FROZEN:
            raise GradsmithError(
                f"`{name}` of `{self.op.__name__}` cannot change: this layer is part of a Symbol, or of a "
                f"loaded graph, that would keep the old value.\nMake a new layer, or bind a `gs.Buffer`."
            )
        for holder in _HOLDERS.pop(self, ()):
            holder._clear_cached_op()
        if isinstance(value, Parameter):
            # Gluon neither replaces a parameter nor collects one that was made elsewhere.
            old = self._reg_params.pop(name, None)
            self.params._params.pop(getattr(old, "name", None), None)
            self.params._params[value.name] = value

    def forward(self, x: Any, *args: Any) -> Any:
        # `load_parameters` takes the place of `initialize`, and knows nothing of these.
        for name in self._unsaved:
            if self._reg_params[name]._data is None:
                self._reg_params[name].initialize(ctx=x.ctx if isinstance(x, mx.nd.NDArray) else None)
        return super().forward(x, *args)

    def hybrid_forward(self, F: Any, /, *args: Any, **parameters: Any) -> Any:
        definition = self.op._definition
        signature = definition.signature
        bound = self._bound()
        given = layers.call_inputs(definition, bound, args, {})
        for name in (*bound, *signature.options):
            given[name] = (
                mx.autograd.is_training()
                if name == layers.MODE and name not in bound
                else parameters[name]
                if name in parameters
                else getattr(self, name)
            )
        axes = tuple((name, self._axis(name)) for name in bound if name in parameters)
        follows_mode = F is mx.sym and layers.MODE in signature.options
        if F is mx.sym:
            self._note_graph()
            given.update({layers.MODE: False} if follows_mode else {})
        return calls.run(tensors.checked(definition, (), given, axes, follows_mode))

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
        names = [
            *self._bound(),
            *(name for name in self.op._definition.signature.options if name != layers.MODE),
        ]
        shown = [self.op.__name__, *(f"{name}={self._shown(name)}" for name in names)]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _shown(self, name: str) -> str:
        value, axis = getattr(self, name), self._axes.get(name)
        if not isinstance(value, Parameter):
            return repr(value)
        kind = "Param" if value._differentiable else "Buffer"
        return f"{kind}(shape={value.shape}{'' if axis is None else f', axis={axis}'})"
