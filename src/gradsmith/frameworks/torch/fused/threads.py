"""torch's own OpenMP pool. Kernels on a second pool would fight it for the cores."""

import ctypes
import functools
import os
from collections.abc import Callable

import torch

from gradsmith.kernels.cpu.geometry import Pool

# Asking also makes a new Python thread adopt `torch.set_num_threads`.
count: Callable[[], int] = torch.get_num_threads


@functools.cache
def pool() -> Pool | None:
    try:
        return Pool.of(ctypes.CDLL(torch._C.__file__))
    except OSError:
        return None


def _run_serially() -> None:
    """OpenMP's threads do not survive a fork, and the child would wait for them for ever."""
    global count
    count = lambda: 1  # noqa: E731


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_serially)
