"""Finds the framework that an object belongs to, without importing any framework first."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from gradsmith.language.kinds import framework_of
from gradsmith.language.scope import CURRENT


def load(framework: str, part: str) -> ModuleType:
    """The module `part` of a framework's folder."""
    return importlib.import_module(f"gradsmith.frameworks.{framework}.{part}")


def runner(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The module whose `call`, `vjp` and `explain` take these arguments: that of the first tensor."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        name = _runner_name(type(value))
        if name:
            return _RUNNERS[name]
    return _RUNNERS[_runner_name(np.ndarray)]


_NESTING = "nesting"
_RUNNERS: dict[str, ModuleType] = {}
_NAMES: dict[type, str] = {}


def _runner_name(kind: type) -> str:
    """The key of a type's runner, which is loaded by now, or "" for a type that is no tensor."""
    if CURRENT.get() is not None:
        _RUNNERS.setdefault(_NESTING, importlib.import_module("gradsmith.language.nesting"))
        return _NESTING
    try:
        return _NAMES[kind]
    except KeyError:
        # NumPy's scalars count as numbers, which go with every framework.
        framework = None if issubclass(kind, np.generic) else framework_of(kind)
        if framework is not None:
            _RUNNERS[framework] = load(framework, "calls")
        return _NAMES.setdefault(kind, framework or "")


# This is all that `torch.compiler.assume_constant_result` does. It has to be here, and without torch, because
# an op's first call, which imports torch's folder, may already be inside `torch.compile`.
_runner_name._dynamo_marked_constant = True  # type: ignore[attr-defined]
# Likewise `tf.autograph.experimental.do_not_convert`. AutoGraph would follow that import, and log a failure.
runner.autograph_info__ = None  # type: ignore[attr-defined]
