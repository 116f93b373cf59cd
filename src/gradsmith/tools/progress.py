"""A progress line on stderr for long jobs. A short job shows nothing."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
# Seconds before the first line, and between lines that a log will keep.
PATIENCE = 3.0


def shown(items: Sequence[T], what: str) -> Iterator[T]:
    stream, due, line = sys.stderr, time.monotonic() + PATIENCE, ""
    in_place = stream is not None and stream.isatty()
    try:
        for done, item in enumerate(items):
            if stream is not None and time.monotonic() >= due:
                line = f"{what}: {done:,} of {len(items):,}"
                print(
                    f"\r{line}" if in_place else line, end="" if in_place else "\n", file=stream, flush=True
                )
                due = time.monotonic() + (0.1 if in_place else PATIENCE)
            yield item
    finally:
        if line and in_place:
            print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)
