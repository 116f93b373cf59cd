"""The search for a forward-mode transform in the source that MindSpore is compiling.

Called inside a graph, `ms.jvp` is parsed and never runs, so nothing else shows that it is there.
"""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mindspore import nn

TRANSFORMS = ("jvp", "jacfwd", "linearize")
_LIBRARIES = {"gradsmith", "mindspore", "numpy", *sys.stdlib_module_names}


def is_mentioned(compiled: Any) -> bool:
    """Whether a function or a Cell names such a transform, or anything that it calls does."""
    pending, seen = [compiled], {}
    while pending:
        found = pending.pop()
        found = found.__self__ if inspect.ismethod(found) else found
        if id(found) in seen:
            continue
        seen[id(found)] = found
        if isinstance(found, nn.Cell):
            if isinstance(found, nn.Jvp):
                return True
            pending += [
                *found.cells(),
                *(value for kind in type(found).__mro__ for value in vars(kind).values()),
            ]
            pending += vars(found).values()
        elif isinstance(found, FunctionType):
            package = str(found.__module__).partition(".")[0]
            if package == "mindspore" and found.__qualname__.partition(".")[0] in TRANSFORMS:
                return True
            # What `ms.jit` or `ms.grad` returns holds the user's function.
            pending += _enclosed(found)
            if package not in _LIBRARIES and not str(found.__globals__.get("__name__")).startswith(
                "mindspore"
            ):
                pending += _named(found)
    return False


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it has no value yet
            continue


def _named(function: FunctionType) -> Iterator[Any]:
    """The globals that it reads, and the members of modules among them that it may read."""
    names = set(_names(function.__code__))
    tables, seen = [function.__globals__], set()
    while tables:
        for value in map(tables.pop().get, names):
            if isinstance(value, ModuleType) and id(value) not in seen:
                seen.add(id(value))
                tables.append(vars(value))
            yield value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
