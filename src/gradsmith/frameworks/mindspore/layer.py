"""`gs.mindspore.Layer`."""

from typing import Any

from mindspore import Parameter, Tensor, nn

from gradsmith.frameworks.mindspore import operators
from gradsmith.frameworks.mindspore.attributes import Attributes
from gradsmith.frameworks.mindspore.graph.specialise import register, specialise
from gradsmith.frameworks.mindspore.scratch import unique_name
from gradsmith.frameworks.mindspore.tensors import DTYPES, is_learned
from gradsmith.language.state import Buffer, Description, Param
from gradsmith.runtime import layers
from gradsmith.runtime.op import Op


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
            op, arguments, lambda name: name in vars(self) or hasattr(Layer, name), Parameter
        )
        for name, value in plain.items():
            if isinstance(value, Parameter):
                setattr(self, name, value)
            else:
                self.__dict__[name] = value
        for name, description in state.items():
            parameter = Parameter(_tensor(description), name, requires_grad=isinstance(description, Param))
            # `ms.save_checkpoint` saves a Cell's Parameters, and leaves out its buffers.
            if isinstance(description, Buffer) and not description._persistent:
                parameter.name = unique_name()
                self.register_buffer(name, parameter, persistent=False)
            else:
                setattr(self, name, parameter)

    def construct(self, *args: Any, **kwargs: Any) -> Tensor:
        return specialise(self._key, args, kwargs)(args, kwargs)

    def extend_repr(self) -> str:
        return layers.summary(self, self._attributes.bound(), self._kind_of)

    def _kind_of(self, name: str) -> str | None:
        if not isinstance(value := getattr(self, name), Tensor):
            return None
        return "Param" if is_learned(value) else "Buffer"

    def __setattr__(self, name: str, value: Any) -> None:
        is_binding = layers.binds_input(self, name, value)
        if "_attributes" not in vars(self) or not self._attributes.took_over(name, value):
            super().__setattr__(name, value)
        if is_binding:
            self._axes.setdefault(name, None)

    def add_flags(self, **flags: Any) -> "Layer":
        # `set_train` comes through here, and writes to `__dict__`.
        if layers.MODE in flags:
            self._attributes.took_over(layers.MODE, flags[layers.MODE])
        super().add_flags(**flags)
        return self

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        base, attributes = super().__getstate__()
        return base, {
            name: value for name, value in attributes.items() if name not in ("_attributes", "_key")
        }

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        super().__setstate__(state)
        self._link()
        # A graph tells Parameters apart by name, and a parent renames only those that it can see.
        for buffer in self._buffers.values():
            if isinstance(buffer, Parameter):
                buffer.name = unique_name()

    def _link(self) -> None:
        self._attributes = Attributes(self)
        self._key = register(self._attributes)


def _tensor(state: Description) -> Tensor:
    return operators.rounded(Tensor(state._value), DTYPES[state._dtype or "float32"])
