"""The figures that stand in for a tensor, so that none has to be kept."""

import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsmith.adapters import Watcher
from gradsmith.kernels import cpu
from gradsmith.language.config import kernels_enabled

NAN, PLUS, MINUS = "NaN", "+inf", "-inf"
BINS = 16
# A histogram of more elements than this is estimated from a sample of this size.
_SAMPLE = 4096
# Small enough to stay in cache for all five reductions, and for float32 sums to be accurate.
_CHUNK = 1 << 15
# From this size on, the fused kernel is worth compiling.
_FUSED = 1 << 16
_ONES = {np.dtype(kind): np.ones(_CHUNK, kind) for kind in (np.float32, np.float64)}


@dataclass(frozen=True, slots=True)
class Statistics:
    """A tensor's figures. `zeros` and `nonfinite` are counts, and the rest are of the finite elements."""

    shape: tuple[int, ...]
    dtype: str
    mean: float = math.nan
    std: float = math.nan
    min: float = math.nan
    max: float = math.nan
    norm: float = math.nan
    zeros: int = 0
    nonfinite: int = 0
    histogram: tuple[int, ...] = ()
    _kinds: frozenset[str] = field(default=frozenset(), repr=False)


def size_of(figures: Statistics) -> int:
    return math.prod(figures.shape)


def as_data(figures: Statistics) -> dict[str, Any]:
    return {one.name: getattr(figures, one.name) for one in fields(Statistics) if one.repr}


def unscaled(figures: Statistics, scale: float) -> Statistics:
    if scale == 1:
        return figures
    changes: dict[str, Any] = {
        name: getattr(figures, name) / scale for name in ("mean", "std", "min", "max", "norm")
    }
    return replace(figures, **changes)


class Measurer:
    """A cache of statistics, since one tensor is a call's result, its parent's, and the next one's input."""

    def __init__(self, adapter: Watcher):
        self._adapter = adapter
        self._known: dict[int, tuple[weakref.ref[Any], object, Statistics]] = {}

    def __call__(self, tensor: Any) -> Statistics:
        values = self._adapter.to_numpy(tensor)
        if values is None:
            return Statistics(self._adapter.shape_of(tensor), self._adapter.dtype_of(tensor))
        flat = values.ravel("K")
        # Writes through `.data` leave the version as it was, so a few values are compared too.
        state = self._adapter.version_of(tensor), values.shape, _sample(flat, 64).tobytes()
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor and known[1] == state:
            return known[2]
        figures = summarise(flat, values.shape, self._adapter.dtype_of(tensor))
        forget = partial(self._known.pop, id(tensor))
        self._known[id(tensor)] = weakref.ref(tensor, forget), state, figures
        return figures

    def forget(self) -> None:
        self._known.clear()


def over_time(values: NDArray[Any] | None, axis: int, of_norms: bool = False) -> list[float]:
    """The mean, or the norm, at each step of a time axis."""
    if values is None or not values.size or not -values.ndim <= axis < values.ndim:
        return []
    steps = np.moveaxis(values, axis, 0)
    with np.errstate(all="ignore"):
        return [
            float(np.sqrt(np.square(one, dtype=float).sum()) if of_norms else one.mean(dtype=float))
            for one in steps
        ]


class _Totals(NamedTuple):
    """The sums and extremes of some values, from which their statistics follow."""

    size: int
    low: float
    high: float
    total: float
    squares: float
    zeros: int


def summarise(flat: NDArray[Any], shape: tuple[int, ...], dtype: str) -> Statistics:
    if not flat.size:
        return Statistics(shape, dtype, norm=0.0)
    with np.errstate(all="ignore"):
        if flat.dtype not in _ONES:
            flat = (np.abs(flat) if flat.dtype.kind == "c" else flat).astype(np.float64)
        quick = _fused_totals(flat) or _totals(_chunks(flat))
        if math.isfinite(quick.low) and math.isfinite(quick.high):
            return _of_finite(flat, quick, shape, dtype)
        finite = flat[np.isfinite(flat)]
        tests = {NAN: np.isnan(flat), PLUS: flat == np.inf, MINUS: flat == -np.inf}
        kinds = frozenset(kind for kind, found in tests.items() if found.any())
        rest = summarise(finite, shape, dtype) if finite.size else Statistics(shape, dtype)
        return replace(rest, nonfinite=flat.size - finite.size, _kinds=kinds)


def _of_finite(flat: NDArray[Any], quick: _Totals, shape: tuple[int, ...], dtype: str) -> Statistics:
    size, low, high, total, squares, zeros = quick
    mean, largest = total / size, max(-low, high)
    variance = squares / size - mean * mean
    if low == high:
        mean, std, norm = low, 0.0, largest * math.sqrt(size)
    elif 1e-12 < largest < 1e12 and variance * 10 > mean * mean:
        std, norm = math.sqrt(variance), math.sqrt(squares)
    else:
        # The squares have left the dtype's range, or the mean has swamped the variance.
        middle = low / 2 + high / 2
        radius = max(high - middle, middle - low)
        careful = _totals((chunk.astype(np.float64) - middle) / radius for chunk in _chunks(flat))
        offset = careful.total / size
        mean, std = middle + offset * radius, math.sqrt(max(careful.squares / size - offset**2, 0)) * radius
        norm = math.hypot(mean, std) * math.sqrt(size)
    return Statistics(shape, dtype, mean, std, low, high, norm, zeros, 0, _histogram(flat, low, high))


def _fused_totals(flat: NDArray[Any]) -> _Totals | None:
    if flat.size < _FUSED or flat.dtype != np.float32 or not kernels_enabled() or cpu.unavailable():
        return None
    from gradsmith.tools.watch import kernel

    if not kernel.loads():
        return None
    whole = flat.size - flat.size % kernel.BLOCK
    lows, highs, totals, squares, zeros = kernel.reduce_blocks(np.ascontiguousarray(flat[:whole]))
    rest = _totals(_chunks(flat[whole:]))
    total = float(totals.sum()) + rest.total
    # The kernel's least and most pass over a NaN, which shows in the sum.
    if not math.isfinite(total) or math.isnan(rest.low):
        return None
    low, high = min(float(lows.min()), rest.low), max(float(highs.max()), rest.high)
    return _Totals(
        flat.size, low, high, total, float(squares.sum()) + rest.squares, int(zeros.sum()) + rest.zeros
    )


def _chunks(flat: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _totals(chunks: Iterable[NDArray[Any]]) -> _Totals:
    size, low, high, total, squares, zeros = 0, math.inf, -math.inf, 0.0, 0.0, 0
    for chunk in chunks:
        least, most = float(chunk.min()), float(chunk.max())
        if math.isnan(least):
            return _Totals(0, least, most, 0, 0, 0)
        size, low, high = size + chunk.size, min(low, least), max(high, most)
        total += _dot(chunk, _ONES[chunk.dtype][: chunk.size])
        squares += _dot(chunk, chunk)
        zeros += int(np.count_nonzero(chunk == 0)) if least <= 0 <= most else 0
    return _Totals(size, low, high, total, squares, zeros)


def _dot(left: NDArray[Any], right: NDArray[Any]) -> float:
    # For float64, BLAS would start threads of its own, which then compete with the framework's.
    return float(left.dot(right) if left.dtype == np.float32 else np.einsum("i,i", left, right))


def _sample(flat: NDArray[Any], size: int) -> NDArray[Any]:
    stride = -(-flat.size // size)
    # A stride that shares a factor with the shape would see only a few channels.
    while stride > 1 and math.gcd(stride, flat.size) > 1:
        stride += 1
    return flat[:: stride or 1]


def _histogram(flat: NDArray[Any], low: float, high: float) -> tuple[int, ...]:
    width = (high / BINS - low / BINS) or 1.0
    sample = _sample(flat, _SAMPLE).astype(np.float64)
    places = np.minimum(sample / width - low / width, BINS - 1).astype(np.intp)
    counts = np.bincount(places, minlength=BINS).tolist()
    # Scaled as running totals, so that they add up to the size exactly.
    totals = [total * flat.size // sample.size for total in accumulate(counts, initial=0)]
    return tuple(after - before for before, after in pairwise(totals))
