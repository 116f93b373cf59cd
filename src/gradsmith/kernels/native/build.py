"""Compiles a shared library once for each user, safely against concurrent and interrupted builds."""

import contextlib
import ctypes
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


class _Unloadable(BuildFailed):
    pass


@contextlib.contextmanager
def library(source: Path, arguments: Sequence[str], built_for: str) -> Iterator[Path]:
    """The compiled `source`, to be loaded inside the block. `built_for` names all else that it depends on.

    The library has been loaded once already, to prove that it can be.
    """
    with contextlib.ExitStack() as stack:
        found = None
        # A cache that is read-only, another user's or mounted `noexec` costs a build in each process.
        with contextlib.suppress(OSError, RuntimeError, _Unloadable):
            found = into_cache(source, arguments, built_for)
        yield found or _build(source, arguments, Path(stack.enter_context(tempfile.TemporaryDirectory())))


def into_cache(source: Path, arguments: Sequence[str], built_for: str) -> Path:
    """The compiled `source` in the cache. Unlike `library`, this raises if the cache cannot be used."""
    folder = _folder(source, arguments, built_for)
    _private(folder.parent)
    return _usable(_private(folder)) or _build_under_lock(source, arguments, folder)


def cached(source: Path, arguments: Sequence[str], built_for: str) -> Path | None:
    """The library if the cache has it. This never compiles, and never waits for a process that does."""
    with contextlib.suppress(OSError, RuntimeError):
        if (folder := _folder(source, arguments, built_for)).is_dir():
            _private(folder.parent)
            return _usable(_private(folder))
    return None


def _folder(source: Path, arguments: Sequence[str], built_for: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradsmith"
    return cache / _digest(repr((source.read_bytes(), arguments, built_for)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _private(folder: Path) -> Path:
    """Makes a folder that only this user can enter. Whoever can write in it can run code as this user."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _usable(folder: Path) -> Path | None:
    """A library of this user's that loads. Each is named by its digest, as a truncated one would crash."""
    for path in folder.glob("*.so"):
        with contextlib.suppress(OSError):
            if path.lstat().st_uid == os.geteuid() and path.stem == _digest(path.read_bytes()):
                ctypes.CDLL(str(path))
                return path
    return None


def _build_under_lock(source: Path, arguments: Sequence[str], folder: Path) -> Path:
    import fcntl  # not on Windows, where nothing is built

    with open(folder / "lock", "a") as lock:
        # The system releases this when its holder dies.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for leftover in folder.glob("unfinished-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return _usable(folder) or _build(source, arguments, folder)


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
        built = output.replace(folder / f"{_digest(output.read_bytes())}.so")
    try:
        ctypes.CDLL(str(built))
    except OSError as error:
        built.unlink()
        raise _Unloadable(f"`{compiler[0]}` made a library that cannot be loaded ({error})") from None
    return built


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise NoCompiler("no C++ compiler was found")
