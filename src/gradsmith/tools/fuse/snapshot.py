"""What a module and its children hold, in a form in which any change is quick to see."""

import inspect
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any, NamedTuple

from gradsmith.adapters import Fuser

# A longer container, or an object further from a module, is only known by its identity.
_MOST_ITEMS, _DEEPEST = 256, 3
PLAIN = (bool, int, float, str, type(None))


class Place(NamedTuple):
    """Where a module keeps a tensor."""

    name: str
    table: Any
    key: Any


class Snapshot:
    """The attributes of a module, its children and their classes, and what those contain."""

    def __init__(self, module: Any, adapter: Fuser):
        self._adapter = adapter
        self.places: list[Place] = []
        # The containers that the module's code can change.
        self.tables: list[Any] = []
        self.has_inner_hooks = False
        self._views: list[Iterable[Any]] = []
        self._facts: list[Hashable] = []
        self._seen: set[int] = set()
        self._add_module("", module)
        # Equal for equal settings. Tensors count only by their places, since a call reads them afresh.
        self.state = tuple(self._facts)
        # No other object can take the identity of one that is kept alive.
        self._kept = [one for one in chain(*self._views) if not isinstance(one, adapter.tensor_type)]
        self._identities = self.identities()

    def identities(self) -> list[int]:
        return list(map(id, chain(*self._views)))

    def is_current(self) -> bool:
        return self.identities() == self._identities

    def _add_module(self, name: str, module: Any) -> None:
        self._facts.append((name, id(module)))
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        attributes = self._adapter.attributes(module)
        self.tables += [vars(module), *attributes.members, attributes.children]
        self._views += [vars(module).values(), attributes.children.values()]
        if name:
            self._views += attributes.hooks
            self.has_inner_hooks |= attributes.is_hooked
        for table in attributes.members:
            self._views.append(table.values())
            self._add_items(name, table, list(table), 0)
        self._add_items(name, vars(module), attributes.settings, 0)
        for kind in attributes.classes:
            if id(kind) not in self._seen:
                self._seen.add(id(kind))
                self._views.append(vars(kind).values())
                self._facts += [(key, _fact(one)) for key, one in vars(kind).items() if key[:2] != "__"]
        for key, child in attributes.children.items():
            if child is not None:
                self._add_module(f"{name}{key}.", child)

    def _add_items(self, prefix: str, table: Any, keys: Iterable[Any], depth: int) -> None:
        for key in keys:
            name, value = f"{prefix}{key}", table[key]
            if isinstance(value, self._adapter.tensor_type) and not isinstance(table, tuple):
                self.places.append(Place(name, table, key))
                self._facts.append(name)
            elif (inner := _contents(value)) is None or depth == _DEEPEST or id(inner) in self._seen:
                self._facts.append((name, _fact(value)))
            else:
                self._seen.add(id(inner))
                self._facts.append((name, id(type(value))))
                self._views.append(inner.values() if isinstance(inner, dict) else inner)
                self.tables += [] if isinstance(inner, tuple) else [inner]
                listed = list(inner) if isinstance(inner, dict) else range(len(inner))
                self._add_items(f"{name}.", inner, listed, depth + 1)


def _fact(value: Any) -> Hashable:
    return repr(value) if isinstance(value, PLAIN) else id(value)


def _contents(value: Any) -> Any:
    """A dict, list or tuple, or the attributes of a plain object such as a config."""
    if not isinstance(value, dict | list | tuple):
        is_code = callable(value) or inspect.ismodule(value)
        value = None if is_code else getattr(value, "__dict__", None)
    return value if value is not None and len(value) <= _MOST_ITEMS else None
