"""A progress line on stderr for long jobs. A short job shows nothing."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
# Seconds before the first line, and between lines that a log will keep.
PATIENCE = 3.0


class Progress:
    """One job's line. A terminal has it rewritten in place."""

    def __init__(self) -> None:
        self._stream, self._due, self._width = sys.stderr, time.monotonic() + PATIENCE, 0

    def show(self, line: str) -> None:
        if self._stream is None or time.monotonic() < self._due:
            return
        if in_place := self._stream.isatty():
            self._width = max(self._width, len(line))
            line = f"\r{line:{self._width}}"
        print(line, end="" if in_place else "\n", file=self._stream, flush=True)
        self._due = time.monotonic() + (0.1 if in_place else PATIENCE)

    def close(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=self._stream, flush=True)


def shown(items: Sequence[T], what: str) -> Iterator[T]:
    with closing(Progress()) as progress:
        for done, item in enumerate(items):
            progress.show(f"{what}: {done:,} of {len(items):,}")
            yield item
