"""Runs a test with the native node or without it, whatever the user's own cache holds."""

import functools
import types
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from gradsmith.frameworks.torch.eager import calls, native
from gradsmith.language.config import BLOCKS_WITHOUT_KERNELS, kernels_enabled
from tests.processes import ROOT

# Not the user's, so that running the tests does not switch the node on.
CACHE = ROOT / "build" / "cache"

both_ways = pytest.mark.usefixtures("node")


@functools.cache
def library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(CACHE))
        return native.compiled()


@functools.cache
def _module():
    return native.load(library())


@dataclass
class Log:
    is_native: bool
    by_node: int = 0  # calls of ops, with kernels switched on
    by_python: int = 0
    asked: list = field(default_factory=list)  # the name of each Python function that the node called


@contextmanager
def using_node(is_native, *, counts_python=False):
    """Yields a Log. To count Python's calls it adds a frame, at which an op's warnings then point."""
    log, call = Log(is_native), calls.call

    def forward(*arguments):
        result = _module().forward(*arguments)
        log.by_node += not isinstance(result, bytes | None)
        return result

    def logged_call(*arguments):
        before = log.by_node
        result = call(*arguments)
        log.by_python += result is not None and log.by_node == before and kernels_enabled() is True
        return result

    def relay(function, values):
        name = getattr(function, "__name__", "a step")
        return native._relay(lambda values: log.asked.append(name) or function(values), values)

    with pytest.MonkeyPatch.context() as patch:
        spy = types.SimpleNamespace(forward=forward, entry=_module().entry) if is_native else None
        patch.setattr(native, "MODULE", spy)
        if counts_python:
            patch.setattr(calls, "call", logged_call)
        if is_native:
            _module().connect(relay, BLOCKS_WITHOUT_KERNELS)
        yield log
