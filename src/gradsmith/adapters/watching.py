"""The records that `gs.watch` and a `Watcher` exchange."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from gradsmith.adapters.models import Around

# The serial number that both frameworks give to the node of a leaf.
LEAF = 2**64 - 1
# Takes what is saved for backward, and gives what to call at each unpacking, which names the module.
Packed = Callable[[Any], Callable[[], str]]


class Listener(Protocol):
    """The receiver of the start and the end of each module call."""

    def enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def leave(self, name: str, result: Any) -> Any:
        """What the caller gets. `result` is None if the call has raised."""


def unchanged(gradient: Any) -> Any:
    return gradient


class Edge(NamedTuple):
    """A place in the autograd graph where a tensor's gradient arrives. `node` is None for a leaf."""

    node: Any
    slot: int
    key: Hashable
    # From what arrives there to the tensor's own gradient.
    convert: Callable[[Any], Any] = unchanged


class ViewBase(NamedTuple):
    """The edge where a view's gradient arrives instead, once the view has been modified in place."""

    edge: Edge
    is_modified: Callable[[], bool]


def around(name: str, listener: Listener) -> Around:
    def call(real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            listener.enter(name, args, kwargs)
            result = real(*args, **kwargs)
        except BaseException:
            listener.leave(name, None)
            raise
        return listener.leave(name, result)

    return call
