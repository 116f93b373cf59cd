"""`gradsmith build`: compiles the native part, and keeps it only if it passes the doctor's self-test."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from gradsmith.adapters import MACHINE
from gradsmith.errors import GradsmithError
from gradsmith.tools.doctor import examined
from gradsmith.tools.doctor.self_test import FAILED

_FRAMEWORK = "torch"


def build(tell: Callable[[str], None]) -> Path:
    """Builds the library and returns its path in the cache. `tell` hears of each stage as it starts."""
    if importlib.util.find_spec(_FRAMEWORK) is None:
        raise GradsmithError("The native part is for torch, which is not installed.\nInstall torch first.")
    tell("Compiling the native part for torch, which takes about half a minute")
    library = MACHINE.of(_FRAMEWORK).build_native_part()
    failures = ["it was interrupted"]
    try:
        tell("Testing it")
        # In another process, since a faulty library may crash.
        rows = examined(_FRAMEWORK)
        failures = [row.detail for row in rows if (row.part, row.outcome) == (_FRAMEWORK, FAILED)]
    finally:
        if failures:
            library.unlink(missing_ok=True)
    if failures:
        raise GradsmithError(
            f"The native part failed its test, and has been removed: {failures[0]}\n"
            f"Run `gradsmith doctor` to test ops without it."
        )
    return library
