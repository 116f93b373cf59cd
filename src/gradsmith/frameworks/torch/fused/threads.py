"""torch's own OpenMP pool. Kernels on a second pool would fight it for the cores."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

import torch

from gradsmith.kernels import cpu
from gradsmith.kernels.cpu.geometry import Pool

# Asking also makes a new Python thread adopt `torch.set_num_threads`.
count: Callable[[], int] = torch.get_num_threads

# pip's torch for Windows loads Intel's runtime, and other builds load LLVM's.
_WINDOWS_RUNTIMES = ("libiomp5md.dll", "libomp.dll")


@functools.cache
def pool() -> Pool | None:
    """torch's pool, or None if it cannot be found. Kernels then run on the calling thread."""
    if cpu.unavailable() or (library := runtime()) is None:
        return None
    from gradsmith.kernels.cpu import kmp

    return Pool.of(library) or kmp.pool_of(library)


def runtime() -> ctypes.CDLL | None:
    """A library in which to look up the OpenMP functions that torch itself calls."""
    if sys.platform == "win32":
        # Windows does not look through a library into those that it links. Loading by name could bring in a
        # second runtime, so this only asks for one that is already in the process.
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return next((ctypes.CDLL(name, handle=h) for name in _WINDOWS_RUNTIMES if (h := find(name))), None)
    try:
        return ctypes.CDLL(torch._C.__file__)
    except (OSError, AttributeError):
        return None


def _run_serially() -> None:
    """Keeps a forked child to one thread. OpenMP's do not survive a fork, and it would wait for ever."""
    global count
    count = lambda: 1  # noqa: E731


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_serially)
