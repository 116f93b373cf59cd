"""Compiles a shared library once for each user, safely against concurrent and interrupted builds."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradsmith.errors import GradsmithError


class NoCompiler(GradsmithError):
    pass


class BuildFailed(GradsmithError):
    pass


@contextlib.contextmanager
def library(source: Path, arguments: Sequence[str], built_for: str) -> Iterator[Path]:
    """The compiled `source`, to be loaded inside the block. `built_for` names all else that it depends on."""
    key = _digest(repr((source.read_bytes(), arguments, built_for)).encode())
    with contextlib.ExitStack() as stack:
        found = None
        # A cache that is read-only or missing costs a build in each process, and no more.
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradsmith" / key
            found = _intact(folder) or _build_under_lock(source, arguments, folder)
        yield found or _build(source, arguments, Path(stack.enter_context(tempfile.TemporaryDirectory())))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _intact(folder: Path) -> Path | None:
    """A library is named by its digest, because loading a truncated one kills the process."""
    return next((path for path in folder.glob("*.so") if path.stem == _digest(path.read_bytes())), None)


def _build_under_lock(source: Path, arguments: Sequence[str], folder: Path) -> Path:
    import fcntl  # not on Windows, where nothing is built

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        # The system releases this when its holder dies.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for leftover in folder.glob("unfinished-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return _intact(folder) or _build(source, arguments, folder)


def _build(source: Path, arguments: Sequence[str], folder: Path) -> Path:
    compiler = _compiler()
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as unfinished:
        output = Path(unfinished) / "library"
        command = [*compiler, str(source), *arguments, "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode or not output.exists():
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise BuildFailed(f"`{compiler[0]}` failed ({cause.strip()})")
        return output.replace(folder / f"{_digest(output.read_bytes())}.so")


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise NoCompiler("no C++ compiler was found")
