"""A model of any framework as a tree of named modules, with their parameters and buffers."""

from typing import Any, Generic, TypeVar

from gradsmith.adapters import AdapterKind, Interceptor, Models, model_name
from gradsmith.adapters.models import Member
from gradsmith.errors import GradsmithError
from gradsmith.language import kinds

_Adapter = TypeVar("_Adapter", bound=Models, covariant=True)
_Interceptor = TypeVar("_Interceptor", bound=Interceptor)


def label(name: str) -> str:
    """A module's name for people: that of the model itself is empty."""
    return name or "(model)"


def joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


class Tree(Generic[_Adapter]):
    """A model's modules by name, as `adapter` reads them. Every tool reads models through this."""

    def __init__(self, model: Any, framework: str, adapter: _Adapter):
        self.model, self.framework, self.adapter = model, framework, adapter
        # Each module under its first name, parents first, as in `named_modules`.
        self.modules: dict[str, Any] = {}
        # Every name of a module -> its first one.
        self.first_names: dict[str, str] = {}
        self._add("", model, {}, frozenset())

    def _add(self, name: str, module: Any, seen: dict[int, str], above: frozenset[int]) -> None:
        self.first_names[name] = seen.setdefault(id(module), name)
        self.modules[self.first_names[name]] = module
        if id(module) not in above:
            for key, child in self.adapter.children(module).items():
                self._add(joined(name, key), child, seen, above | {id(module)})

    def members(self) -> list[tuple[list[str], Member]]:
        """Each parameter and buffer once, with all its names."""
        found: dict[int, tuple[list[str], Member]] = {}
        for name, first in self.first_names.items():
            for member in self.adapter.members(self.modules[first]):
                found.setdefault(id(member.tensor), ([], member))[0].append(joined(name, member.name))
        return list(found.values())


def tree_of(model: Any, tool: str, part: AdapterKind[_Interceptor]) -> Tree[_Interceptor]:
    """The tree of a model that a user gave to `tool`, which needs the adapter `part`."""
    framework, supported = kinds.framework_of(type(model)) or "", part.frameworks()
    if framework and framework not in supported and callable(model):
        raise GradsmithError(
            f"{tool} needs {' or '.join(map(model_name, supported))}, and `{type(model).__name__}` is a "
            f"{framework} model.\nIt supports only these frameworks: {', '.join(supported)}."
        )
    if framework not in supported or not (adapter := part.of(framework)).is_module(model):
        got = f"the class `{model.__name__}`" if isinstance(model, type) else f"a `{type(model).__name__}`"
        raise GradsmithError(
            f"{tool} needs {' or '.join(map(model_name, supported))}, and got {got}.\n"
            f"Pass an instance of the model. Wrap a plain function in a module."
        )
    adapter.require_visible(model, tool)
    return Tree(model, framework, adapter)
