"""A record of what a module and its children hold, in a form in which any change is quick to see."""

import inspect
import random
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters import Fuser
from gradsmith.tools.check.source import is_users_module

# To keep a call quick, it does not look inside a longer container, or an object further from a module.
_MOST_ITEMS, _DEEPEST = 256, 3
PLAIN = (bool, int, float, str, type(None))
# These change in place, and hold no objects whose identities would show it.
_OPAQUE = (np.ndarray, bytearray, random.Random, np.random.Generator, np.random.RandomState, Iterator)


class Place(NamedTuple):
    """Where a module keeps a tensor."""

    name: str
    table: Any
    key: Any


class Snapshot:
    """The attributes of a module, its children and their classes, and what those contain.

    It keeps live views of them, and sees a change by the identities of the objects in those views.
    """

    def __init__(self, module: Any, adapter: Fuser):
        self._adapter = adapter
        self.places: list[Place] = []
        # The containers that the module's code can change.
        self.tables: list[Any] = []
        # The reasons why the module must run its own code, each as words that follow "it".
        self.obstacles: list[str] = []
        self._modules: list[Any] = []
        self._views: list[Iterable[Any]] = []
        self._long_views: list[Iterable[Any]] = []
        self._facts: list[Hashable] = []
        self._seen: set[int] = set()
        # The modules that attributes refer to, by the attributes' names.
        self._referred: dict[str, Any] = {}
        self._add_module("", module)
        for name, other in self._referred.items():
            if id(other) not in self._seen:
                self.obstacles.append(f"holds a module that is not its child, in `{name}`")
        # Equal for equal settings. Tensors count only by their places, since a call reads them afresh.
        self.state = tuple(self._facts)
        # No other object can take the identity of one that is kept alive.
        self._kept = [one for one in self._objects() if not isinstance(one, adapter.tensor_type)]
        self._identities = list(map(id, self._objects()))

    def is_current(self) -> bool:
        return list(map(id, self._objects())) == self._identities

    def all_identities(self) -> list[int]:
        """The identities of all that it holds now, in long containers too."""
        return list(map(id, chain(self._objects(), *self._long_views)))

    def _objects(self) -> Iterator[Any]:
        return chain(map(type, self._modules), *self._views)

    def _add_module(self, name: str, module: Any) -> None:
        self._facts.append((name, id(module), id(type(module))))
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self._modules.append(module)
        attributes = self._adapter.attributes(module)
        self.tables += [vars(module), *attributes.members, attributes.children]
        self._views += [vars(module).values(), attributes.children.values()]
        if name:
            self._views += attributes.hooks
            self.obstacles += ["has a hook on a module inside it"] * attributes.is_hooked
        for table in attributes.members:
            self._views.append(table.values())
            self._add_items(name, table, list(table), 0)
        self._add_items(name, vars(module), attributes.settings, 0)
        for kind in attributes.classes:
            if id(kind) not in self._seen:
                self._seen.add(id(kind))
                self._views.append(vars(kind).values())
                self._add_items(name, vars(kind), [key for key in vars(kind) if key[:2] != "__"], 0)
        for key, child in attributes.children.items():
            if child is not None:
                self._add_module(f"{name}{key}.", child)

    def _add_items(self, prefix: str, table: Any, keys: Iterable[Any], depth: int) -> None:
        for key in keys:
            name, value = f"{prefix}{key}", table[key]
            # A trace puts a copy in a tensor's place, so the table has to take one.
            if isinstance(value, self._adapter.tensor_type) and isinstance(table, dict | list):
                self.places.append(Place(name, table, key))
                self._facts.append(name)
            elif isinstance(value, PLAIN):
                self._facts.append((name, repr(value)))
            else:
                self._add_object(name, value, depth)

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        owner = value.__self__ if inspect.ismethod(value) else value
        inner = None
        if self._adapter.is_module(owner):
            self._referred[name] = owner
        elif isinstance(owner, (*_OPAQUE, self._adapter.tensor_type)):
            self.obstacles.append(
                f"holds a `{type(owner).__name__}` in `{name}`, whose changes no guard sees"
            )
        elif depth < _DEEPEST and id(owner) not in self._seen:
            inner = _contents(owner)
        is_followed = inner is not None and len(inner) <= _MOST_ITEMS
        self._facts.append((name, id(type(value) if is_followed and not callable(value) else value)))
        if inner is None:
            return
        self._seen.add(id(owner))
        self.tables += [inner] if isinstance(inner, dict | list | set | deque) else []
        views = self._views if is_followed else self._long_views
        views.append(inner.values() if isinstance(inner, Mapping) else inner)
        if is_followed:
            table = inner if isinstance(inner, Mapping | list) else tuple(inner)
            keys = list(table) if isinstance(table, Mapping) else range(len(table))
            self._add_items(f"{name}.", table, keys, depth + 1)


def _contents(value: Any) -> Any:
    """A container itself, or the attributes of an object such as a config or a schedule. None for code."""
    if isinstance(value, dict | list | tuple | set | deque):
        return value
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    if is_code or (callable(value) and not is_users_module(type(value).__module__)):
        return None
    return _Slots(value) or getattr(value, "__dict__", None)


class _Slots(Mapping[str, Any]):
    """A live view of the attributes that an object keeps in `__slots__`."""

    def __init__(self, owner: Any):
        self._owner = owner
        kinds = [vars(kind) for kind in type(owner).__mro__ if "__slots__" in vars(kind)]
        self._names = [name for kind in kinds for name in kind if inspect.ismemberdescriptor(kind[name])]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
