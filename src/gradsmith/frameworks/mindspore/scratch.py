"""Unique names, and a private folder for the files that MindSpore insists on. It ends with the process."""

import atexit
import functools
import os
import shutil
import tempfile
import uuid
from pathlib import Path


@functools.cache
def folder() -> Path:
    path = Path(tempfile.mkdtemp(prefix="gradsmith-"))
    atexit.register(_remove, path, os.getpid())
    return path


def unique_name() -> str:
    return f"gradsmith_{uuid.uuid4().hex}"


def _remove(path: Path, owner: int) -> None:
    """A forked child leaves the folder to its parent."""
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
