"""Writes files so that a failure leaves neither half a file nor a damaged old one."""

import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradsmith.errors import GradsmithError

PathLike = str | os.PathLike[str]


def as_path(path: object, user: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not isinstance(os.fspath(path), str):
        raise GradsmithError(
            f"{user} needs a path, and got a `{type(path).__name__}`.\nPass a str or a Path."
        )
    return Path(path).expanduser()


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device, such as /dev/stdout: it takes data, and holds none to lose."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to. Its content reaches `path` only if the block succeeds."""
    try:
        with _copied_into(path) if is_stream(path) else _renamed_to(path) as temporary:
            yield temporary
    except OSError as error:
        raise GradsmithError(
            f"Cannot write `{path}`: {error.strerror or error}.\n"
            f"Name a file in a folder that exists, has room and is writable."
        ) from error


@contextmanager
def _copied_into(stream: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder) / "content"
        temporary.touch()
        yield temporary
        with temporary.open("rb") as source, stream.open("wb") as destination:
            shutil.copyfileobj(source, destination)


@contextmanager
def _renamed_to(path: Path) -> Iterator[Path]:
    # Through a link, as `open` would write.
    final = Path(os.path.realpath(path))
    temporary = final.parent / f".gradsmith-{uuid.uuid4().hex}.tmp"
    old = final.stat() if final.exists() else None
    try:
        # Made here, so that a bad folder is reported in the same words whatever does the writing. The old
        # file may be private, so this one is too until it has the old one's mode.
        temporary.touch(0o600 if old else 0o666, exist_ok=False)
        like = old or temporary.stat()
        yield temporary
        # Otherwise a power cut could leave the new name on an empty file.
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if sys.platform != "win32":
            # The mode gives rights to the file's group and owner. Only root may set the owner.
            with suppress(OSError):
                os.chown(temporary, -1, like.st_gid)
                os.chown(temporary, like.st_uid, -1)
        # Some file systems have no modes.
        with suppress(OSError):
            temporary.chmod(stat.S_IMODE(like.st_mode))
        os.replace(temporary, final)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
