"""The judgement of whether a trial's readings are the reference's, but for rounding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools.record.readings import Nudge, Reading

# For results. Gradients and running statistics are longer sums, and get more.
TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_FOR_GRADIENTS = 4
# Each round nudges one way and then the other, so that one of the two crosses any jump that is near enough.
_ROUNDS = 4
# The least size that is taken for a mask's.
_MASK = 1e3


class ReadingVerdict(NamedTuple):
    """The outcome for one reading: its largest error that is not excused, and counts of elements."""

    reading: Reading
    error: float
    tolerance: float
    wrong: int
    excused: int
    # The flat index of the wrong element with the largest error.
    worst: int


def judged(
    readings: Sequence[Reading], again: Callable[[Nudge | None], Sequence[Reading]]
) -> list[ReadingVerdict]:
    """A verdict on each reading of a trial, which `again` repeats.

    An element is excused if inputs within rounding give the reference's value. That covers a rounding or a
    threshold that falls the other way, and a sum that cancels to mere noise.
    """
    # One coarse tensor makes everything that is computed from it coarse.
    base = max((TOLERANCES.get(dtype, 0) for reading in readings for dtype in reading.dtypes), default=0)
    bands = [_Band(reading, base) for reading in readings]
    # The spread of a random module would excuse anything.
    if any(band.wrong for band in bands) and are_identical(readings, again(None)):
        for number in range(2 * _ROUNDS):
            nudged = again(partial(_nudge, number // 2, base / 2 * (-1) ** number))
            if are_alike(readings, nudged):
                for band, reading in zip(bands, nudged, strict=True):
                    band.widen(reading.actual)
            if not any(band.wrong for band in bands):
                break
    return [band.verdict() for band in bands]


def is_short(values: Array) -> Array:
    """Where a number has at most four decimal digits, as one that somebody has typed does."""
    with np.errstate(all="ignore"):
        unit = 10 ** (np.floor(np.log10(np.abs(values), dtype=np.float64)) - 3)
        typed = np.rint(values / unit) * unit
        return np.asarray((values == 0) | (typed.astype(np.float32) == values.astype(np.float32)))


def _nudge(round_: int, size: float, values: Array) -> Array:
    """Moves each value up or down by this share, but breaks no exact tie: no rounding makes one.

    Equal values move together. Those that look chosen stay, since the code may hold the same constant: zero,
    short numbers, and any value that fills a tenth of a tensor.
    """
    bits = values.astype(np.float64).view(np.uint64)
    with np.errstate(over="ignore"):
        hashed = (bits ^ (bits >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    signs = ((hashed >> np.uint64(63 - round_)) & np.uint64(1)).astype(np.int8) * 2 - 1
    sample = values.reshape(-1)[:: max(1, values.size // 4096)]
    distinct, counts = np.unique(sample, return_counts=True)
    stays = np.isin(values, distinct[counts > max(3, sample.size // 10)])
    # Every number of a 16-bit dtype is short in binary.
    if abs(size) < TOLERANCES["float16"] / 4:
        stays |= is_short(values) | (bits << np.uint64(20) == 0)
    return np.asarray(np.where(stays, values, values * (1 + size * signs)), values.dtype)


def are_alike(first: Sequence[Reading], second: Sequence[Reading]) -> bool:
    return [(one.what, one.actual.shape) for one in first] == [(one.what, one.actual.shape) for one in second]


def are_identical(first: Sequence[Reading], second: Sequence[Reading]) -> bool:
    """Whether two runs gave the same, up to the order of a parallel sum."""
    return are_alike(first, second) and all(
        np.allclose(one.actual, other.actual, 1e-4, 1e-4 * typical(one.actual), equal_nan=True)
        or one.kind == "parameter-grad"
        for one, other in zip(first, second, strict=True)
    )


def typical(values: Array) -> float:
    """The upper quartile of the sizes that are not zero. A few huge ones would swamp a mean.

    So would an additive mask, so a large size that fills a tenth of the tensor does not count.
    """
    sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64))
    while sizes.size:
        rank = 3 * (sizes.size - 1) // 4
        quartile = float(np.partition(sizes, rank)[rank])
        if quartile < _MASK or (np.abs(sizes - quartile) <= 0.01 * quartile).sum() < max(3, sizes.size / 10):
            return quartile
        sizes = sizes[sizes < 0.99 * quartile]
    return 0.0


class _Band:
    """The range of values that the model has given for the elements that were wrong at first."""

    def __init__(self, reading: Reading, base: float):
        self._reading = reading
        self._tolerance = base * (1 if reading.kind == "forward" else _FOR_GRADIENTS)
        if reading.dtypes[0] not in FLOAT_DTYPES:
            self._tolerance = 0
        expected, actual = (one.astype(np.float64).reshape(-1) for one in (reading.expected, reading.actual))
        # Next to its own size, so that an element near zero is not held to more digits than its neighbours.
        scale = np.abs(expected) + (typical(expected) or typical(actual) or 1)
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.abs(actual - expected) / scale, nan=np.inf, posinf=np.inf)
        errors[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
        self._places = np.flatnonzero(errors > self._tolerance)
        self._error_of_rest = float(errors.max(initial=0, where=errors <= self._tolerance))
        self._errors, self._expected = errors[self._places], expected[self._places]
        self._slack = np.nan_to_num(scale[self._places], posinf=0) * self._tolerance
        self._low = self._high = actual[self._places]
        self._is_wrong = np.ones(self._places.size, bool)

    @property
    def wrong(self) -> int:
        return int(self._is_wrong.sum())

    def widen(self, actual: Array) -> None:
        values = actual.reshape(-1)[self._places]
        self._low, self._high = np.minimum(self._low, values), np.maximum(self._high, values)
        self._is_wrong &= ~(
            (self._low - self._slack <= self._expected) & (self._expected <= self._high + self._slack)
        )

    def verdict(self) -> ReadingVerdict:
        error = float(self._errors.max(initial=self._error_of_rest, where=self._is_wrong))
        worst = int(self._places[np.argmax(np.where(self._is_wrong, self._errors, 0))]) if self.wrong else 0
        return ReadingVerdict(
            self._reading, error, self._tolerance, self.wrong, self._places.size - self.wrong, worst
        )
