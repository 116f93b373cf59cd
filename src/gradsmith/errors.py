"""The errors and warnings that every part of gradsmith raises."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class GradsmithError(Exception):
    """Base class of every error that gradsmith raises on purpose."""

    __module__ = "gradsmith"


class _MissingExtra(GradsmithError, ImportError):
    pass


@contextmanager
def needs_extra(name: str, package: str = "", user: str = "") -> Iterator[None]:
    """Names the extra to install if its package, by default of the same name, turns out to be missing."""
    package, user = package or name, user or f"`gs.{name}`"
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != package:
            raise
        raise _MissingExtra(
            f"{user} needs the package `{package}`, which is not installed.\n"
            f'Install gradsmith with that extra: `pip install ".[{name}]"` in its checkout.'
        ) from None


def warn(message: str) -> None:
    """Warns at the nearest line outside gradsmith."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
