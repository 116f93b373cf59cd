"""Writes files so that a failure leaves neither half a file nor a damaged old one."""

import os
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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` only if the block succeeds."""
    # Through a link, as `open` would write.
    final = Path(os.path.realpath(path))
    temporary = final.parent / f".gradsmith-{uuid.uuid4().hex}.tmp"
    try:
        # Made here, so that a bad folder is reported in the same words whatever does the writing.
        temporary.touch(exist_ok=False)
        yield temporary
        os.replace(temporary, final)
    except OSError as error:
        raise GradsmithError(
            f"Cannot write `{path}`: {error.strerror or error}.\n"
            f"Name a file in a folder that exists, has room and is writable."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
