"""Fused CUDA kernels, compiled with Triton. Ask `unavailable` before importing `kernel` from here."""

import functools
import importlib

# Triton 3.5 always flushes denormals in CUDA's maths library, where torch keeps them.
OLDEST_TRITON = (3, 6)


@functools.cache
def unavailable() -> str | None:
    """Why this machine cannot compile kernels, if it cannot."""
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
            return f"Triton {version} is older than {'.'.join(map(str, OLDEST_TRITON))}"
        importlib.import_module("gradsmith.kernels.gpu.kernel")
    except (ImportError, OSError) as error:
        return f"Triton cannot be used here ({error})"
    return None
