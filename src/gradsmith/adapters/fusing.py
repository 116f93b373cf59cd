"""The records that `gs.fuse` and a `Fuser` exchange."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol


class Attributes(NamedTuple):
    """All that one module's forward may read of it. The dicts are the module's own, and change with it."""

    # The keys of `vars(module)` that are not the framework's bookkeeping.
    settings: Sequence[str]
    # The tables of its parameters and buffers, and that of its children.
    members: Sequence[dict[str, Any]]
    children: dict[str, Any]
    # Views of the hooks that a call of it would run, and whether anything listens to its calls.
    hooks: Sequence[Iterable[Any]]
    is_hooked: bool
    # Its classes, short of the framework's base class.
    classes: Sequence[type]


class Finish(Protocol):
    """A function that gives an op's result the dtype, layout and need for a gradient of the module's."""

    @property
    def dtype_name(self) -> str: ...

    def __call__(self, result: Any) -> Any: ...
