"""A model of any framework as a tree of named modules, with their parameters and buffers."""

from collections.abc import Sequence
from typing import Any

from gradsmith.adapters.models import Member
from gradsmith.errors import GradsmithError
from gradsmith.language import kinds
from gradsmith.runtime import dispatch

_MODELS = {"torch": "a torch Module", "mindspore": "a MindSpore Cell", "mxnet": "an MXNet Block"}


def label(name: str) -> str:
    """A module's name for people: that of the model itself is empty."""
    return name or "(model)"


def joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


class Tree:
    def __init__(self, model: Any, user: str, frameworks: Sequence[str]):
        self.framework = kinds.framework_of(type(model)) or ""
        self.api: Any = (
            dispatch.load(self.framework, "tools.models") if self.framework in frameworks else None
        )
        if self.api is None or not isinstance(model, self.api.MODEL):
            got = (
                f"the class `{model.__name__}`" if isinstance(model, type) else f"a `{type(model).__name__}`"
            )
            raise GradsmithError(
                f"{user} needs {' or '.join(_MODELS[name] for name in frameworks)}, and got {got}.\n"
                f"Pass an instance of the model. Wrap a plain function in a module."
            )
        self.api.check(model, user)
        self.model = model
        # Each module under its first name, parents first, as in `named_modules`.
        self.modules: dict[str, Any] = {}
        # Every name of a module -> its first one.
        self.first_names: dict[str, str] = {}
        self._add("", model, {}, frozenset())

    def _add(self, name: str, module: Any, seen: dict[int, str], above: frozenset[int]) -> None:
        self.first_names[name] = seen.setdefault(id(module), name)
        self.modules[self.first_names[name]] = module
        if id(module) not in above:
            for key, child in self.api.children(module).items():
                self._add(joined(name, key), child, seen, above | {id(module)})

    def members(self) -> list[tuple[list[str], Member]]:
        """Each parameter and buffer once, with all its names."""
        found: dict[int, tuple[list[str], Member]] = {}
        for name, first in self.first_names.items():
            for member in self.api.members(self.modules[first]):
                found.setdefault(id(member.tensor), ([], member))[0].append(joined(name, member.name))
        return list(found.values())
