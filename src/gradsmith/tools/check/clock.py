"""The clock that every run of a subject passes, which shows progress and stops a check that is too long."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gradsmith.tools.progress import Progress

# A subject is slow if none of this many runs takes fewer seconds than this of its own thread's time.
_RUNS, _SLOW = 12, 0.03


class OutOfTime(BaseException):
    """The signal to stop. It is no Exception, so that it is not taken for a failure of the subject."""


class Clock:
    """A deadline that stops only a large or slow subject, so a busy machine changes no small one's report."""

    def __init__(self) -> None:
        self.progress = Progress()
        # What the progress line says: the subject, and then the phase.
        self.job = self.phase = ""
        self.allow(math.inf)

    def allow(self, seconds: float) -> None:
        self._deadline, self._quickest, self._runs = time.monotonic() + seconds, math.inf, 0

    @contextmanager
    def run(self, is_large: bool) -> Iterator[None]:
        start = time.thread_time()
        if time.monotonic() > self._deadline and (
            is_large or (self._runs >= _RUNS and self._quickest > _SLOW)
        ):
            raise OutOfTime
        if self.phase:
            self.progress.show(f"{self.job}: {self.phase}")
        yield
        self._runs += 1
        self._quickest = min(self._quickest, time.thread_time() - start)
