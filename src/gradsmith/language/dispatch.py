"""Finds the framework that an object belongs to, without importing any framework first."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from gradsmith.language.scope import CURRENT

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


def runner(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ModuleType:
    """The module whose `call`, `vjp` and `explain` take these arguments: that of the first tensor."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        found = _runner_for(type(value))
        if found is not None:
            return found
    fallback = _runner_for(np.ndarray)
    assert fallback is not None
    return fallback


_RUNNERS: dict[type, ModuleType | None] = {}


def _runner_for(kind: type) -> ModuleType | None:
    if CURRENT.get() is not None:
        return importlib.import_module("gradsmith.language.nesting")
    try:
        return _RUNNERS[kind]
    except KeyError:
        # NumPy's scalars count as numbers, which go with every framework.
        framework = None if issubclass(kind, np.generic) else framework_of(kind)
        return _RUNNERS.setdefault(kind, None if framework is None else load(framework, "calls"))


# This is all that `torch.compiler.assume_constant_result` does. It has to be here, and without torch, because
# an op's first call, which imports torch's folder, may already be inside `torch.compile`.
_runner_for._dynamo_marked_constant = True  # type: ignore[attr-defined]
