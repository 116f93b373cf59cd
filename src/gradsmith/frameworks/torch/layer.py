"""`gs.torch.Layer`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from gradsmith.frameworks import layers
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.language.op import Op
from gradsmith.language.state import Buffer, State


class Layer(nn.Module):
    """An op as a module. Keywords bind its inputs and options, and become attributes of the same names.

    Bind an input to a `gs.Param`, a `gs.Buffer` or a number. The inputs left over are the call's arguments.
    """

    # A pickle holds this name and the attributes `op` and `_axes`, so all three have to stay.
    __module__ = "gradsmith.torch"

    def __init__(self, op: Op[...], /, **arguments: Any):
        super().__init__()
        self.op = op
        self._axes: dict[str, int | None] = {}
        state, plain, self._axes = layers.bindings(
            op, arguments, lambda name: name in vars(self) or hasattr(Layer, name)
        )
        for name, value in plain.items():
            setattr(self, name, value)
        for name, description in state.items():
            if isinstance(description, Buffer):
                self.register_buffer(name, _tensor(description), persistent=description._persistent)
            else:
                self.register_parameter(name, nn.Parameter(_tensor(description)))

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        definition = self.op._definition
        signature = definition.signature
        bound = self._bound()
        inputs = layers.call_inputs(definition, bound, args, kwargs)
        data = [value for value in inputs.values() if isinstance(value, Tensor | Proxy)]
        for name in bound:
            inputs[name] = self._aligned(name, data)
        result: Tensor = self.op(**inputs, **{name: getattr(self, name) for name in signature.options})
        return result

    def _bound(self) -> list[str]:
        """The inputs that were bound at construction, or have been registered since."""
        inputs = self.op._definition.signature.inputs
        return [
            name for name in inputs if name in self._axes or name in self._parameters or name in self._buffers
        ]

    def _aligned(self, name: str, data: list[Any]) -> Any:
        value, axis = getattr(self, name), self._axes.get(name)
        if not data or not isinstance(value, Tensor | Proxy):
            return value
        if isinstance(data[0], Proxy) or torch.jit.is_tracing():  # type: ignore[no-untyped-call, attr-defined]
            # Sizes are symbolic here, and cannot be checked.
            if axis is None:
                return value
            return value.reshape((-1,) + (1,) * (data[0].dim() - 1 - axis if axis >= 0 else -1 - axis))
        widest = data[0].shape if len(data) == 1 else torch.broadcast_shapes(*(t.shape for t in data))  # type: ignore[no-untyped-call]
        assert isinstance(value, Tensor)
        shape = layers.aligned_shape(self.op._definition, name, value.shape, axis, widest)
        return value if len(shape) == value.dim() else value.reshape(shape)

    def extra_repr(self) -> str:
        names = [
            *self._bound(),
            *(name for name in self.op._definition.signature.options if name != layers.MODE),
        ]
        return ", ".join([self.op.__name__, *(f"{name}={self._shown(name)}" for name in names)])

    def _shown(self, name: str) -> str:
        value, axis = getattr(self, name), self._axes.get(name)
        if not isinstance(value, Tensor):
            return repr(value)
        kind = "Buffer" if name in self._buffers else "Param"
        return f"{kind}(shape={tuple(value.shape)}{'' if axis is None else f', axis={axis}'})"


def _tensor(state: State) -> Tensor:
    return torch.tensor(
        state._value, dtype=DTYPES[state._dtype] if state._dtype else torch.get_default_dtype()
    )
