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


# The extras whose packages do not exist wherever gradsmith does. docs/platforms.md has the whole table.
_EXISTS_FOR = {
    "gpu": "Linux",
    "jax": "Python 3.11 or later",
    "keras": "Python 3.11 or later",
    "mindspore": "Python 3.10 to 3.12",
    "mxnet": "Python 3.10 and 3.11, on Linux and Intel Macs",
}


def where_offered(extra: str) -> str:
    """The clause that follows an extra's name to say where it exists. It is empty if that is everywhere."""
    return f", which exists only for {_EXISTS_FOR[extra]}" if extra in _EXISTS_FOR else ""


def how_to_install(extra: str) -> str:
    """The advice for a missing extra, which says where there is one to install."""
    return f'Install the extra `{extra}`{where_offered(extra)}: `pip install ".[{extra}]"` in the checkout.'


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
            f"{user} needs the package `{package}`, which is not installed.\n{how_to_install(name)}"
        ) from None


def warn(message: str) -> None:
    """Warns at the nearest line outside gradsmith."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
