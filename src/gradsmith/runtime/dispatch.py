"""The lookup from a call's arguments to the framework that takes it.

A framework's folder is imported only when one of its tensors arrives, so `import gradsmith` imports none.
"""

import importlib
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from gradsmith.language import nesting
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.language.scope import CURRENT
from gradsmith.runtime.entry import Arguments, Entry, Keywords


class Receiver(Protocol):
    """What an op hands its calls to: a framework's `Entry`, or a go-between such as Keras's."""

    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any: ...

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]: ...

    def explain(self, definition: Definition, args: Arguments, kwargs: Keywords) -> str: ...


def load(framework: str, part: str) -> ModuleType:
    """The module `part` of a framework's folder. Each caller declares what it expects as a protocol."""
    return importlib.import_module(f"gradsmith.frameworks.{framework}.{part}")


def entry_of(framework: str) -> Entry:
    entry: Entry = load(framework, "backend").ENTRY
    return entry


def receiver(args: Arguments, kwargs: Keywords) -> Receiver:
    """The receiver for the first tensor among the arguments, or NumPy's if there is none."""
    for value in args:
        if name := _receiver_name(type(value)):
            return _RECEIVERS[name]
    for value in kwargs.values():
        if name := _receiver_name(type(value)):
            return _RECEIVERS[name]
    return _RECEIVERS[_receiver_name(np.ndarray)]


_RECEIVERS: dict[str, Receiver] = {"nesting": nesting}
_NAMES: dict[type, str] = {}


def _receiver_name(kind: type) -> str:
    """The key of a type's receiver, which is loaded by now, or "" for a type that is no tensor."""
    if CURRENT.get() is not None:
        return "nesting"
    try:
        return _NAMES[kind]
    except KeyError:
        # NumPy's scalars count as numbers, which go with every framework.
        framework = None if issubclass(kind, np.generic) else framework_of(kind)
        if framework is not None:
            _RECEIVERS[framework] = load(framework, "backend").ENTRY
        return _NAMES.setdefault(kind, framework or "")


# This is all that `torch.compiler.assume_constant_result` does. It has to be here, and without torch, because
# an op's first call, which imports torch's folder, may already be inside `torch.compile`.
_receiver_name._dynamo_marked_constant = True  # type: ignore[attr-defined]
# Likewise `tf.autograph.experimental.do_not_convert`. AutoGraph would follow that import, and log a failure.
receiver.autograph_info__ = None  # type: ignore[attr-defined]
