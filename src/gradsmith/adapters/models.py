"""The records and helpers that every framework's adapters share for reading and patching models."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from types import MethodType
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from gradsmith.adapters.undo import Undo

Array = NDArray[Any]
# What `isinstance` takes.
Types = type | tuple[type, ...]
# The tensors to go backward from, each with its upstream gradient.
Roots = list[tuple[Any, Array]]
# (the real call, its arguments, its keyword arguments) -> what the caller gets
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
NoiseKind = Literal["uniform", "normal"]
# (the kind, the shape, a ticket) -> noise that is uniform on (0, 1) or standard normal, or None to leave the
# draw alone. A checkpoint that runs a call again brings the same tickets, and so gets the same noise.
NoiseSource = Callable[[NoiseKind, tuple[int, ...], Hashable], Array | None]


class Unreadable(Exception):
    """The error for a tensor that the tools cannot convert, which is no fault of the user's code."""


class Member(NamedTuple):
    """A parameter or a buffer of one module."""

    name: str
    tensor: Any
    is_parameter: bool
    trainable: bool
    persistent: bool = True


def members_in(
    parameters: Mapping[str, Any], buffers: Mapping[str, Any], unsaved: set[str]
) -> Iterator[Member]:
    """The members of a module that keeps them in two tables. `unsaved` names its non-persistent buffers."""
    for name, parameter in parameters.items():
        if parameter is not None:
            yield Member(name, parameter, True, bool(parameter.requires_grad))
    for name, buffer in buffers.items():
        if buffer is not None:
            yield Member(name, buffer, False, False, name not in unsaved)


def wrap(module: Any, method: str, around: Around, undo: Undo) -> None:
    """Sends one object's calls of a method through `around`."""
    real = getattr(module, method)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self is module:
            return around(real, args, kwargs)
        return getattr(type(self), method)(self, *args, **kwargs)

    # As a method of the same name, it is bound anew in a deep copy, and a pickle holds the class's own.
    call.__name__ = method
    undo.override(vars(module), method, MethodType(call, module))
