"""Fused CPU kernels, compiled with LLVM. Ask `unavailable` before importing anything else from here."""

import functools
import importlib


@functools.cache
def unavailable() -> str | None:
    """Why this machine cannot run kernels, if it cannot."""
    try:
        importlib.import_module("llvmlite.binding").check_jit_execution()
        importlib.import_module("gradsmith.kernels.cpu.kernel")
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be used here ({error})"
    return None
