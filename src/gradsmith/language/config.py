"""The switch between fused kernels and the portable path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gradsmith.errors import GradsmithError

_KERNELS = ContextVar(
    "gradsmith kernels", default=os.environ.get("GRADSMITH_KERNELS", "").strip().lower() not in ("0", "false")
)

kernels_enabled = _KERNELS.get
KERNELS_OFF = "kernels are switched off by `gs.config` or GRADSMITH_KERNELS"

# One item for each such block that is open, in any thread.
BLOCKS_WITHOUT_KERNELS: list[None] = []


def kernels_enabled_everywhere() -> bool:
    """For a compiler that works on threads of its own, which see no context."""
    return kernels_enabled() and not BLOCKS_WITHOUT_KERNELS


@contextmanager
def config(*, kernels: bool) -> Iterator[None]:
    """With `kernels=False`, ops that this thread calls inside the block take the portable path."""
    if not isinstance(kernels, bool):
        raise GradsmithError(f"`gs.config` got `kernels={kernels!r}`.\nPass True or False.")
    token = _KERNELS.set(kernels)
    if not kernels:
        BLOCKS_WITHOUT_KERNELS.append(None)
    try:
        yield
    finally:
        if not kernels:
            BLOCKS_WITHOUT_KERNELS.pop()
        _KERNELS.reset(token)
