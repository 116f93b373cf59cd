"""Fused CPU kernels, compiled with LLVM. Ask `unavailable` before importing anything else from here."""

import functools
import importlib
import re

from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.errors import GradsmithError, warn

# Earlier releases cannot parse our IR. Numba pins llvmlite, so one may be installed despite our bound.
OLDEST_LLVMLITE = (0, 45)

_warned: set[str] = set()


class CannotLoad(GradsmithError):
    """This machine cannot run the code that LLVM made for it."""


def why_not(graph: Graph) -> str | None:
    """Why this graph gets no kernel, if it gets none."""
    if (reason := unavailable() or failure(graph)) is not None:
        return reason
    from gradsmith.kernels.cpu.kernel import is_too_large

    return "the op is too long for a kernel to compile quickly" if is_too_large(graph) else None


def give_up(graph: Graph, error: CannotLoad) -> None:
    """Sends this graph to the portable path from now on. Other graphs keep their kernels."""
    _failures(graph).append(f"its kernel could not be loaded ({str(error).splitlines()[0]})")
    if str(error) not in _warned:
        _warned.add(str(error))
        warn(f"`{graph.name}` takes the portable path, which is slower. {error}")


def failure(graph: Graph) -> str | None:
    """Why this graph was given up on, if it was."""
    return next(iter(_failures(graph)), None)


@per_graph
def _failures(graph: Graph) -> list[str]:
    return []


@functools.cache
def unavailable() -> str | None:
    """Why this machine cannot run kernels, if it cannot."""
    try:
        version = importlib.import_module("llvmlite").__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_LLVMLITE:
            return f"llvmlite {version} is older than {'.'.join(map(str, OLDEST_LLVMLITE))}"
        importlib.import_module("llvmlite.binding").check_jit_execution()
        importlib.import_module("gradsmith.kernels.cpu.kernel")
    except Exception as error:  # a release that we have not seen may fail in any way
        return f"llvmlite cannot be used here ({error})"
    return None
