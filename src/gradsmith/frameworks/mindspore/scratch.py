"""A private folder for the files that MindSpore insists on. It lasts as long as the process."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path


@functools.cache
def folder() -> Path:
    path = Path(tempfile.mkdtemp(prefix="gradsmith-"))
    atexit.register(_remove, path, os.getpid())
    return path


def _remove(path: Path, owner: int) -> None:
    """A forked child leaves the folder to its parent."""
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
