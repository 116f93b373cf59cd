"""Functions that find and replace the tensors in nested arguments and results, by a path such as `0.mask`."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradsmith.adapters.models import Types


def arguments(args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    """A call's arguments as one value. Paths start with a position or a keyword."""
    return {**dict(enumerate(args)), **kwargs}


def split(given: Mapping[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The reverse of `arguments`."""
    args = tuple(value for key, value in given.items() if isinstance(key, int))
    return args, {key: value for key, value in given.items() if isinstance(key, str)}


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and items, or None for any other value."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any, kind: Types) -> dict[str, Any]:
    """Everything of this kind in `value`, by path. A bare value has the path `0`."""
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        found[path] = leaf
        return leaf

    mapped(value, kind, note)
    return found


def mapped(value: Any, kind: Types, change: Callable[[str, Any], Any], copies_all: bool = False) -> Any:
    """`value` with each leaf changed. The containers that hold a change are copied, or all of them."""
    return _Walk(kind, change, copies_all).visit(value, "")


class _Walk:
    """One traversal of a nested value, which gives each leaf a path of its own and stops at cycles."""

    def __init__(self, kind: Types, change: Callable[[str, Any], Any], copies_all: bool):
        self._kind, self._change, self._copies_all = kind, change, copies_all
        self._paths: set[str] = set()
        self._open: set[int] = set()

    def visit(self, value: Any, prefix: str) -> Any:
        if isinstance(value, self._kind):
            path = prefix[:-1] if prefix else "0"
            # The keys 1 and "1" spell the same path, and so do "a.b" and "b" within "a".
            while path in self._paths:
                path += "'"
            self._paths.add(path)
            return self._change(path, value)
        items = items_of(value)
        if items is None or id(value) in self._open:
            return value
        self._open.add(id(value))
        visited = [(key, item, self.visit(item, f"{prefix}{key}.")) for key, item in items]
        self._open.remove(id(value))
        changes = {key: new for key, old, new in visited if new is not old}
        return _rebuilt(value, changes) if changes or self._copies_all else value


def _rebuilt(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        if hasattr(value, "_replace"):
            return value._replace(**changes)
        return type(value)([changes.get(index, item) for index, item in enumerate(value)])
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return {**value, **changes}
    result = copy.copy(value)
    for key, item in changes.items():
        if isinstance(value, Mapping | list):
            result[key] = item
        else:
            # A dataclass may be frozen.
            object.__setattr__(result, key, item)
    return result
