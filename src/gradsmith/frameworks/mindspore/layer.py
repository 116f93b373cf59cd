"""`gs.mindspore.Layer`."""

import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from gradsmith.errors import GradsmithError
from gradsmith.frameworks import layers
from gradsmith.frameworks.mindspore import cells, operators
from gradsmith.frameworks.mindspore.graphs import Source
from gradsmith.frameworks.mindspore.specialise import is_exporting, register, specialise, unique_name
from gradsmith.frameworks.mindspore.tasks import DYNAMIC, broadcast
from gradsmith.frameworks.mindspore.tensors import DTYPES, Symbol, name_of
from gradsmith.language.op import Op, definition_of
from gradsmith.language.state import Buffer, State


class Layer(nn.Cell):  # type: ignore[misc]
    """An op as a Cell. Keywords bind its inputs and options, and become attributes of the same names.

    Bind an input to a `gs.Param`, a `gs.Buffer` or a number. The inputs left over are the call's arguments.
    """

    # A pickle holds this name and the attributes `op` and `_axes`, so all three have to stay.
    __module__ = "gradsmith.mindspore"

    def __init__(self, op: Op[...], /, **arguments: Any):
        super().__init__()
        self.op = op
        self._axes: dict[str, int | None] = {}
        self._link()
        state, plain, self._axes = layers.bindings(
            op, arguments, lambda name: name in vars(self) or hasattr(Layer, name)
        )
        vars(self).update(plain)
        for name, description in state.items():
            is_buffer = isinstance(description, Buffer)
            parameter = Parameter(_tensor(description), name, requires_grad=not is_buffer)
            # `ms.save_checkpoint` saves Parameters, and leaves out what Cells call buffers.
            if isinstance(description, Buffer) and not description._persistent:
                parameter.name = unique_name()
                self.register_buffer(name, parameter, persistent=False)
            else:
                setattr(self, name, parameter)

    def construct(self, *args: Any, **kwargs: Any) -> Tensor:
        return specialise(self._key, args, kwargs)(args, kwargs)

    def extend_repr(self) -> str:
        names = [
            *_bound(self),
            *(name for name in self.op._definition.signature.options if name != layers.MODE),
        ]
        return ", ".join([self.op.__name__, *(f"{name}={self._shown(name)}" for name in names)])

    def _shown(self, name: str) -> str:
        value, axis = getattr(self, name), self._axes.get(name)
        if not isinstance(value, Tensor):
            return repr(value)
        kind = "Param" if isinstance(value, Parameter) and value.requires_grad else "Buffer"
        return f"{kind}(shape={value.shape}{'' if axis is None else f', axis={axis}'})"

    def __setattr__(self, name: str, value: Any) -> None:
        if "_calls" not in vars(self) or not self._calls.took_over(name, value):
            super().__setattr__(name, value)

    def add_flags(self, **flags: Any) -> "Layer":
        # `set_train` comes through here, and writes to `__dict__`.
        if layers.MODE in flags:
            self._calls.took_over(layers.MODE, flags[layers.MODE])
        super().add_flags(**flags)
        return self

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        base, attributes = super().__getstate__()
        return base, {name: value for name, value in attributes.items() if name not in ("_calls", "_key")}

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        super().__setstate__(state)
        self._link()
        for buffer in self._buffers.values():
            if isinstance(buffer, Parameter):
                buffer.name = unique_name()

    def _link(self) -> None:
        self._calls = _Calls(self)
        self._key = register(self._calls)


class _Calls:
    """Runs a layer in either mode, and keeps the graphs that were compiled from it up to date."""

    def __init__(self, layer: Layer):
        # Weakly, so that a layer and its tensors go as soon as they are dropped.
        self._layer = weakref.proxy(layer)
        self._definition = definition_of(layer.op, "A layer")
        # Compiled graphs read numbers and the mode from these. They are in no Cell, so in no checkpoint.
        self._live: dict[str, Parameter] = {}
        self._is_compiled = False

    def eager(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        return self._layer.op(**self._arguments(inputs, options, lambda name: getattr(self._layer, name)))

    def compiled(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        source, definition, is_live = Source(), self._definition, not is_exporting()
        arguments = self._arguments(inputs, options, lambda name: self._symbol(name, source, is_live))
        mode = arguments.get(layers.MODE)
        if layers.MODE in definition.signature.options and isinstance(mode, Symbol):
            training, evaluating = (
                source.call(definition, (), {**arguments, layers.MODE: value}) for value in (True, False)
            )
            body = [cells.define(f"if {mode.expression}", training), *evaluating]
        else:
            body = source.call(definition, (), arguments)
        self._is_compiled |= is_live
        return source.load(body)

    def took_over(self, name: str, value: Any) -> bool:
        """Passes a new attribute on to compiled graphs, or raises. True if there is nothing left to store."""
        layer, signature = self._layer, self._definition.signature
        if name not in signature.defaults and name != "op":
            return False
        old = getattr(layer, name, None)
        if isinstance(old, Parameter) and isinstance(value, Tensor | numbers.Real):
            if not isinstance(value, Parameter):
                self._fill(name, old, value)
                return True
        new = self._plain(name, value)
        if name in self._live and type(new) is type(self._plain(name, old)):
            self._fill(name, self._live[name], new)
        elif self._is_compiled and not _is_same(new, self._plain(name, old)):
            raise GradsmithError(
                f"`{name}` of this `{signature.name}` layer is part of a compiled graph, which would keep the "
                f"old value.\nSet it before the first compiled call, or make a new layer. Numbers for float "
                f"options and inputs, and the values of Parameters, can change at any time."
            )
        return False

    def _fill(self, name: str, parameter: Parameter, value: Any) -> None:
        """In place: after `set_data`, a compiled graph in MindSpore 2.10 goes on reading the old memory."""
        if not isinstance(value, Tensor):
            value = Tensor(np.full(parameter.shape, value))
        if value.shape != parameter.shape:
            raise GradsmithError(
                f"`{name}` of `{self._definition.name}` has the shape {parameter.shape}, and got a tensor of "
                f"shape {value.shape}.\nAssign a new `ms.Parameter` to change its shape."
            )
        ops.assign(
            parameter, operators.rounded(value, parameter.dtype) if value.dtype != parameter.dtype else value
        )

    def _plain(self, name: str, value: Any) -> Any:
        """An attribute as the op takes it."""
        signature = self._definition.signature
        if name in signature.options:
            return bool(value) if name == layers.MODE else signature.option(name, value)
        return float(value) if isinstance(value, numbers.Real) else value

    def _symbol(self, name: str, source: Source, is_live: bool) -> Any:
        value = self._plain(name, getattr(self._layer, name))
        if isinstance(value, Tensor):
            if not is_live and isinstance(value, Parameter) and name not in self._layer._params:
                value = Tensor(value)
            return Symbol(source.name(value), value.shape, name_of(value.dtype))
        if not is_live or not (type(value) is float or name == layers.MODE):
            return value
        if name not in self._live:
            self._live[name] = Parameter(Tensor(np.array(value)), unique_name(), requires_grad=False)
        return Symbol(source.name(self._live[name]), value=value)

    def _arguments(
        self, inputs: tuple[Any, ...], options: Mapping[str, Any], read: Callable[[str], Any]
    ) -> dict[str, Any]:
        bound = _bound(self._layer)
        arguments = layers.call_inputs(self._definition, bound, inputs, options)
        data = [value.shape for value in arguments.values() if isinstance(value, Tensor | Symbol)]
        arguments.update({name: self._aligned(name, read(name), data) for name in bound})
        return {**arguments, **{name: read(name) for name in self._definition.signature.options}}

    def _aligned(self, name: str, value: Any, data: list[tuple[int, ...]]) -> Any:
        if not data or not isinstance(value, Tensor | Symbol) or len(value.shape) != 1:
            return value
        try:
            widest = data[0] if len(data) == 1 else broadcast(data)
        except ValueError:
            return value  # The op names the inputs that do not fit.
        # A dynamic size is taken on trust.
        sizes = [value.shape[0] if size == DYNAMIC else size for size in widest]
        shape = layers.aligned_shape(self._definition, name, value.shape, self._layer._axes.get(name), sizes)
        if shape == value.shape:
            return value
        if isinstance(value, Symbol):
            return Symbol(f"ops.reshape({value.expression}, {shape})", shape, value.dtype)
        return ops.reshape(value, shape)


def _bound(layer: Layer) -> list[str]:
    """The inputs that were bound at construction, or have been registered since."""
    inputs = layer.op._definition.signature.inputs
    return [name for name in inputs if name in layer._axes or name in layer._params or name in layer._buffers]


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and a == b)


def _tensor(state: State) -> Tensor:
    return operators.rounded(Tensor(state._value), DTYPES[state._dtype or "float32"])
