"""A subject along single elements of one input, and what finite differences say about it there."""

from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.check.runs import EPSILON, Probe, rounded, weights
from gradsmith.tools.check.subject import Subject

# Steps of finite differences, relative to the point. The ratio is not round, so that rounding errors at
# different steps do not agree by design.
_STEPS = 0.016 / 4.3 ** np.arange(6)
_STEPS_IN_FLOAT32 = 4
# An estimate counts as smooth if those around it agree to this share of it.
_SMOOTH = 0.01
# Enough to tell a small jump from a slope, and for a gradient enough to read four digits of its place.
_BISECTIONS = {False: 20, True: 13}


class Lines:
    """One function of a number for each of `elements`: the result, as that element alone is moved.

    Where the slot is wide, one call moves them all. Elsewhere each takes a call, and its result is the sum of
    the subject's results, or those in `mask`, under `dy`. Where the subject raises, the answer is NaN.
    """

    def __init__(self, subject: Subject, probe: Probe, slot: int, elements: Array, mask: Array | None = None):
        self.subject, self.probe, self.slot, self.elements = subject, probe, slot, elements
        self.is_wide = slot in probe.wide
        self.dtype = subject.dtype(probe, slot)
        self._array = subject.exact(probe, slot)
        self.start = self._array.ravel()[elements]
        run = subject.run(probe)
        self._values = run.values
        # Outside its domain a result has no slope, though its rule may give a number.
        used = run.live & np.isfinite(run.values)
        self.dy = np.ones(run.values.size) if self.is_wide else weights(run.values.size) * used
        self._mask = mask
        if mask is not None:
            self.dy = self.dy * mask
        # The size of the result, for judging its rounding errors.
        summed = 4 * np.linalg.norm(np.nan_to_num(self.dy * run.values))
        self.size = np.abs(run.values[elements]) if self.is_wide else np.full(elements.size, summed)

    def moved(self, points: Array) -> Probe:
        array = self._array.copy()
        array.flat[self.elements] = points
        return self.probe.replacing(self.slot, array)

    def starting_at(self, points: Array) -> "Lines":
        return Lines(self.subject, self.moved(points), self.slot, self.elements, self._mask)

    def value(self, points: Array) -> Array:
        if self.is_wide:
            run = self.subject.attempt(self.moved(points))
            return np.full(points.size, np.nan) if run is None else run.values[self.elements]
        return np.array([self._change(*pair) for pair in zip(self.elements, points, strict=True)])

    def gradient(self, points: Array, factor: float = 1.0) -> Array:
        """The rule's gradient of each element for `factor` times `dy`, with all moved at once."""
        probe = self.moved(points)
        run = self.subject.attempt(probe, factor * self.dy)
        if run is None:
            return np.full(points.size, np.nan)
        return run.gradient(probe, self.slot).ravel()[self.elements]

    def _change(self, element: int, point: float) -> float:
        array = self._array.copy()
        array.flat[element] = point
        return self.change(self.probe.replacing(self.slot, array))

    def change(self, probe: Probe) -> float:
        """The change in the sum of the results under `dy`, from the first probe to this one."""
        run = self.subject.attempt(probe)
        if run is None or run.values.size != self._values.size:
            return np.nan
        # Results that are NaN and stay so belong to other elements.
        is_same = (run.values == self._values) | (np.isnan(run.values) & np.isnan(self._values))
        return float(self.dy @ np.where(is_same, 0, run.values - self._values))

    def centre(self) -> Array:
        return self._values[self.elements] if self.is_wide else np.zeros(self.elements.size)

    def step(self, relative: float) -> Array:
        """A step that lands on a number of the dtype."""
        size = np.abs(self.start)
        return rounded(size + relative * np.where(size == 0, 0.1, np.minimum(size, 4)), self.dtype) - size

    def rough_slope(self) -> Array:
        step = self.step(_STEPS[1])
        return np.asarray((self.value(self.start + step) - self.value(self.start - step)) / (2 * step))


class Slopes(NamedTuple):
    """Estimates of each element's slope. The first axis goes from long steps to short ones."""

    slope: Array
    error: Array
    is_smooth: Array
    # Per element: the longest step over which the value does not change at all, or 0.
    flat_for: Array
    longest: Array

    @property
    def best(self) -> Array:
        """The most accurate smooth estimate, or NaN."""
        choice = np.argmin(np.where(self.is_smooth, self.error, np.inf), axis=0)
        return np.where(self.is_smooth.any(0), np.take_along_axis(self.slope, choice[None], 0)[0], np.nan)


def slopes(lines: Lines) -> Slopes:
    count = len(_STEPS) if lines.dtype == "float64" else _STEPS_IN_FLOAT32
    steps = np.array([lines.step(relative) for relative in _STEPS[:count]])
    centre = lines.centre()
    rises = np.array([lines.value(lines.start + step) - centre for step in steps])
    falls = np.array([centre - lines.value(lines.start - step) for step in steps])
    central, bend = (rises + falls) / (2 * steps), (rises - falls) / steps
    ratio = steps[1:] / steps[:-1]
    # Richardson's extrapolation. The bend of a smooth function shrinks with the step, and a kink's does not.
    refined = (central[1:] - ratio**2 * central[:-1]) / (1 - ratio**2)
    kink = np.abs(bend[2:] - ratio[1:] * bend[1:-1])
    noise = EPSILON[lines.dtype] * lines.size / steps[2:]
    slope, error = refined[1:], np.abs(refined[1:] - refined[:-1]) + kink + noise
    flat_for = np.max(np.where((rises == 0) & (falls == 0), steps, 0), axis=0)
    return Slopes(slope, error, error < _SMOOTH * np.abs(slope), flat_for, steps[0])


def suspect(subject: Subject, probe: Probe, slot: int) -> int | None:
    """The element of a slot whose gradient looks most wrong, if any does.

    All the elements are moved at once, so that a single wrong one shows, and then that is found by halving.
    """
    along = Lines(subject, probe, slot, np.arange(probe.arrays[slot].size))
    share = 1e-6 if along.dtype == "float64" else 1e-3
    steps = rounded(along.start * (1 + share * weights(along.start.size)), along.dtype) - along.start
    promised = np.nan_to_num(along.gradient(along.start) * steps, posinf=0, neginf=0)

    def excess(low: int, high: int) -> float:
        moves = np.zeros(steps.size)
        moves[low:high] = steps[low:high]
        above, below = (along.change(along.moved(along.start + side * moves)) for side in (1, -1))
        return float((above - below) / 2 - promised[low:high].sum())

    low, high = 0, steps.size
    total = excess(low, high)
    if not abs(total) > _SMOOTH * np.sqrt(np.mean(promised**2)):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        left = excess(low, middle)
        low, high, total = (
            (low, middle, left) if abs(left) > abs(total - left) else (middle, high, total - left)
        )
    return low


def has_finite_slope(lines: Lines, limit: float) -> Array:
    """Whether the slope on both sides is below `limit`, and does not grow as the point is approached."""
    near, far = (1e-6, 1e-3) if lines.dtype == "float64" else (1e-4, 1e-2)
    steps = [lines.step(relative) for relative in (near, far)]
    finite = np.isfinite(lines.centre()) & (steps[0] > 0)
    for side in (-1, 1):
        # Beside the point and not through it, since a jump there is no reason for a NaN.
        close, distant = (
            np.abs(lines.value(lines.start + 2 * side * step) - lines.value(lines.start + side * step)) / step
            for step in steps
        )
        noise = 4 * EPSILON[lines.dtype] * lines.size / steps[0]
        finite &= (close < limit) & (close <= 1.2 * distant + noise + 1e-3)
    return np.asarray(finite)


def jumps_here(lines: Lines) -> Array:
    """Whether the value at the very point stands apart from those above it."""
    near, far = (
        np.abs(lines.value(lines.start + lines.step(size)) - lines.centre()) for size in (1e-5, 1e-3)
    )
    return _is_a_jump(near, far, lines.size)


def _is_a_jump(near: Array, far: Array, size: Array) -> Array:
    """Whether a rise is as high from near as from far. A pole is higher, and a steep slope lower."""
    return np.asarray(
        (near > 64 * EPSILON["float32"] * np.maximum(size, 1)) & (np.abs(far - near) < 0.2 * near)
    )


class Jumps(NamedTuple):
    """The outcome of a search for jumps: a short interval for each element, and whether it holds one."""

    low: Array
    high: Array
    found: Array


def jumps(lines: Lines, low: Array, high: Array, of_gradient: bool = False) -> Jumps:
    """Looks for a jump in each interval, by keeping the half that its slope explains the less."""
    function = lines.gradient if of_gradient else lines.value
    low, high = rounded(low, lines.dtype), rounded(high, lines.dtype)
    at_low, at_high = function(low), function(high)
    for _ in range(_BISECTIONS[of_gradient]):
        middle = rounded((low + high) / 2, lines.dtype)
        beside = rounded(middle + (high - low) / 64, lines.dtype)
        at_middle = function(middle)
        short = function(beside) - at_middle
        left, right = at_middle - at_low, at_high - at_middle
        slope = np.where(beside > middle, short / (beside - middle), 0)
        goes_left = np.abs(left - slope * (middle - low)) > np.abs(right - slope * (high - middle))
        # The short step may itself hold the jump.
        goes_left &= np.abs(short) <= np.maximum(np.abs(left), np.abs(right)) / 2
        low, at_low = np.where(goes_left, low, middle), np.where(goes_left, at_low, at_middle)
        high, at_high = np.where(goes_left, middle, high), np.where(goes_left, at_middle, at_high)
    width = np.maximum(high - low, EPSILON[lines.dtype] * np.abs(high))
    near, far = (np.abs(function(high + n * width) - function(low - n * width)) for n in (1, 32))
    found = _is_a_jump(near, far, np.abs(at_low) if lines.is_wide else lines.size)
    return Jumps(low - width, high + width, found)
