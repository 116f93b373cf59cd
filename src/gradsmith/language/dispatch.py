"""Finds the framework that an object belongs to, without importing any framework first."""

import importlib
from types import ModuleType

# The top-level module of a type -> its folder in `gradsmith.frameworks`.
FRAMEWORKS = {
    "numpy": "numpy",
    "torch": "torch",
    "mindspore": "mindspore",
    "mxnet": "mxnet",
}


def framework_of(kind: type) -> str | None:
    """The framework that defines `kind` or one of its bases: a tensor, layer or function class."""
    for base in kind.__mro__:
        name = FRAMEWORKS.get(str(base.__module__).partition(".")[0])
        if name is not None:
            return name
    return None


def load(framework: str, part: str) -> ModuleType:
    """The module `part` of a framework's folder."""
    return importlib.import_module(f"gradsmith.frameworks.{framework}.{part}")
