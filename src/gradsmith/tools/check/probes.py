"""The inputs that a subject is tried on.

The data, which is the first input, takes all kinds of values. The others keep near their examples, since a
scale of zero or a lower bound above the upper one would show faults that nobody meets.
"""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.check import guessing, lines
from gradsmith.tools.check.runs import Failure, Probe, ProbeRun, same, weights
from gradsmith.tools.check.subject import Subject

# An elementwise subject gets this many cases in each call. One size means that JAX compiles once.
LANES = 1024
# The shape of the data where another input is broadcast to it.
BROADCAST = (3, 4)


def _both_signs(*values: Array | list[float]) -> Array:
    joined = np.concatenate(values)
    return np.stack([joined, -joined], axis=1).ravel()


_ROUND = np.concatenate(
    [
        [0.0],
        _both_signs([1, 0.5, 2], np.arange(0.25, 4.1, 0.25), np.arange(5, 11), [0.1, 0.3, 20, 50, 100, 1000]),
    ]
)
_TINY_AND_LARGE = _both_signs(10.0 ** np.array([-20, -12, -9, -6, -4, -3, 4, 5, 6, 8]), [0, 30, 90, 200, 750])
# The sizes that a model in half precision meets.
HALF_RANGE = (1e-3, 100.0)


class Probes:
    """The probes of one subject, in groups. Each group is made when it is first needed."""

    def __init__(self, subject: Subject):
        self.subject = subject
        is_empty = subject.data is None or not subject.example.arrays[subject.data].size
        self._data = None if is_empty else subject.data

    @cached_property
    def is_random(self) -> bool:
        probe = (self.sweeps or self.ordinary)[0]
        runs = [self.subject.attempt(probe, weights, seed) for seed in range(4)]
        return any(one and runs[0] and not same(runs[0], one) for one in runs[1:])

    @cached_property
    def is_unrepeatable(self) -> bool:
        """Whether its value has noise that no seed controls, so that finite differences can say nothing."""
        first, *others = (self.subject.attempt(self.ordinary[-1]) for _ in range(3))
        return first is not None and not any(
            one is None
            or one.shapes != first.shapes
            or np.allclose(one.values, first.values, 1e-3, equal_nan=True)
            for one in others
        )

    @cached_property
    def precise(self) -> str | None:
        """The dtype for finite differences: the widest that the subject keeps."""
        for dtype in ("float64", "float32"):
            if dtype in self.subject.adapter.dtypes:
                run = self.subject.attempt(self.subject.example._replace(dtype=dtype), weights)
                if run and (dtype == "float32" or "float32" not in run.dtypes):
                    return dtype
        return None

    @cached_property
    def ordinary(self) -> list[Probe]:
        """The example, and others of its shapes with moderate values."""
        example, generator = self.subject.example, np.random.default_rng(1)
        if self._data is None:
            return [example]
        values = example.arrays[self._data]
        drawn = [generator.normal(0, scale, values.shape).round(2) for scale in (1, 3)]
        return [example, *self._accepted([example.replacing(self._data, one) for one in drawn])]

    @cached_property
    def varied(self) -> list[Probe]:
        """The example with each further input that learns moved by a few percent, if it has one value only.

        A new layer has weights of 1 and biases of 0, which would hide a rule that leaves them out.
        """
        subject, generator = self.subject, np.random.default_rng(7)
        probe = example = subject.example
        run = subject.attempt(example, weights)
        for slot in subject.wanted if run else ():
            values = example.arrays[slot]
            is_plain = np.unique(values).size == 1 and (values.size > 1 or values.item() in (0, 1))
            if slot != self._data and is_plain and run and run.gradient(example, slot).any():
                shares = generator.uniform(0.02, 0.06, values.shape).round(3)
                probe = probe.replacing(slot, values * (1 - shares) if values.any() else shares)
        return [probe] if probe is not example and subject.attempt(probe) else []

    @cached_property
    def wide(self) -> Probe | None:
        """The example repeated over all the lanes, if the subject is elementwise and takes that."""
        if self._data is None:
            return None
        subject, shape = self.subject, self.subject.slots[self._data].example.shape
        if not self._keeps_apart(subject.example, {self._data}):
            return None
        full = {
            i for i, slot in enumerate(subject.slots) if slot.example.shape == shape and not slot.is_state
        }
        longer = (math.ceil(LANES / math.prod(shape[1:])), *shape[1:])
        stacked = (math.ceil(LANES / math.prod(shape)), *shape)
        for wider in ((LANES,), longer, stacked):
            for slots in dict.fromkeys([frozenset(full), frozenset({self._data})]):
                arrays = enumerate(subject.example.arrays)
                probe = Probe(
                    tuple(np.resize(one, wider) if i in slots else one for i, one in arrays), wide=slots
                )
                run = subject.attempt(probe, weights)
                if run and not run.seen.unreduced and self._keeps_apart(probe, slots):
                    return probe
        return None

    @cached_property
    def sweeps(self) -> list[Probe]:
        """Wide probes with round, random and tied values."""
        if self.wide is None or self._data is None:
            return []
        generator, example = np.random.default_rng(2), self.wide.arrays[self._data].ravel()
        spread = _both_signs(np.geomspace(0.01, 1000, 60) * generator.uniform(1, 1.2, 60))
        drawn = [generator.normal(0, scale, 200).round(3) for scale in (1, 3)]
        around = example[:100] * generator.normal(0, 2, 100)
        values = np.concatenate([_ROUND, _ROUND, spread, *drawn, example[:100], around])
        probes = [self._filled(self.wide, self._data, values)]
        for slot in sorted(self.wide.wide - {self._data}):
            if self._is_free(slot):
                probes.append(self._filled(self.wide, slot, np.concatenate([_ROUND[:-8], *drawn])))
        return self._accepted(probes) or [self.wide]

    @cached_property
    def ties(self) -> list[Probe]:
        """The data equal to each other input, to each number, to zero, and to itself."""
        if self._data is None:
            return []
        base = self.wide or self.subject.example
        shape = base.arrays[self._data].shape
        found = [np.resize(_both_signs([0.0, *self.subject.numbers]), shape), np.resize(_ROUND[:7], shape)]
        found += [np.zeros(shape), np.ones(shape)]
        for slot, other in enumerate(base.arrays):
            if slot != self._data and self.subject.slots[slot].is_float and _broadcasts(other.shape, shape):
                exact = np.broadcast_to(self.subject.exact(base, slot), shape)
                found += [exact, -exact]
        if self.wide is not None:
            choice = np.random.default_rng(4).integers(len(found), size=(1, *shape))
            found = list(np.take_along_axis(np.array(found), choice, 0))
        return self._accepted([base.replacing(self._data, values) for values in found[:12]])

    @cached_property
    def edges(self) -> list[Probe]:
        """The points where the gradient of an elementwise subject jumps, as it does at a kink."""
        return self._at_jumps(of_gradient=True)

    @cached_property
    def steps(self) -> list[Probe]:
        """The points where its value jumps."""
        return self._at_jumps(of_gradient=False)

    @cached_property
    def extremes(self) -> list[Probe]:
        """The data at tiny and at large values."""
        if self._data is None:
            return []
        if self.wide is not None:
            return self._accepted([self._filled(self.wide, self._data, _TINY_AND_LARGE)])
        base = self.ordinary[min(1, len(self.ordinary) - 1)]
        return self._accepted(
            [base.replacing(self._data, base.arrays[self._data] * n) for n in (1e-6, 30, 1e3)]
        )

    @cached_property
    def broadcasts(self) -> list[Probe]:
        """Each further input of an elementwise subject in turn, smaller than the data."""
        if self.wide is None or len(self.wide.wide) < 2:
            return []
        found = []
        for small in sorted(self.wide.wide.intersection(self.subject.wanted) - {self._data}):
            for shape in (BROADCAST[1:], (BROADCAST[0], 1)):
                arrays = tuple(
                    np.resize(one, shape if i == small else BROADCAST) if i in self.wide.wide else one
                    for i, one in enumerate(self.subject.example.arrays)
                )
                run = self.subject.attempt(Probe(arrays))
                found += [Probe(arrays)] if run and run.shapes == [BROADCAST] else []
        return found

    @cached_property
    def outcomes(self) -> list[tuple[Probe, ProbeRun | Failure]]:
        """Each probe, with the outcome of a forward and a backward pass on it."""
        return [(probe, self.subject.outcome(probe, weights)) for probe in self.all()]

    @property
    def runs(self) -> list[tuple[Probe, ProbeRun]]:
        return [(probe, outcome) for probe, outcome in self.outcomes if isinstance(outcome, ProbeRun)]

    def all(self) -> Iterator[Probe]:
        """Every probe. Those that make the simplest findings come first."""
        for group in (self.sweeps, self.ties, self.edges, self.ordinary, self.varied, self.extremes):
            yield from group

    def search(self, probe: Probe, slot: int, of_gradient: bool = False) -> tuple[lines.Lines, lines.Jumps]:
        """Looks for jumps along a wide slot: over the whole range of the data, or else near its values."""
        along = lines.Lines(self.subject, probe, slot, np.arange(probe.arrays[slot].size))
        low, high = _cells(along.start.size) if slot == self._data else intervals_around(along.start)
        allowed = self.sweeps[0].arrays[slot]
        if slot == self._data and not self.subject.attempt(along.moved(low)):
            low, high = (np.clip(end, allowed.min(), allowed.max()) for end in (low, high))
        return along, lines.jumps(along, low, high, of_gradient)

    def _at_jumps(self, of_gradient: bool) -> list[Probe]:
        if self.wide is None or self._data is None:
            return []
        along, jumps = self.search(self.wide._replace(dtype=self.precise), self._data, of_gradient)
        points = np.where(jumps.found, _shortest(jumps.low, jumps.high), along.start)
        return self._accepted([along.moved(points)._replace(dtype=None)]) if jumps.found.any() else []

    def _is_free(self, slot: int) -> bool:
        """Whether an input looks like more data: it has both signs, and is no bound or end of a range."""
        given = self.subject.slots[slot]
        others = [
            one for i, one in enumerate(self.subject.slots) if i not in (slot, self._data) and one.is_float
        ]
        gaps = [given.example - one.example for one in others if one.example.shape == given.example.shape]
        is_ordered = any((gap >= 0).all() or (gap <= 0).all() for gap in gaps)
        has_both_signs = bool(given.example.min() < 0 < given.example.max())
        return given.wanted and has_both_signs and not is_ordered and not guessing.is_a_bound(given.name)

    def _filled(self, probe: Probe, slot: int, values: Array) -> Probe:
        return probe.replacing(slot, np.resize(values, probe.arrays[slot].shape))

    def _accepted(self, probes: list[Probe]) -> list[Probe]:
        """The probes, each with its data narrowed until the subject no longer refuses it."""
        assert self._data is not None
        example = self.subject.slots[self._data].example
        found = []
        for probe in probes:
            values = probe.arrays[self._data]
            allowed: list[Array] = [
                np.ones(values.shape, bool),
                values > 0,
                (values >= 0) & (values <= 1),
                (values >= example.min()) & (values <= example.max()),
            ]
            narrowed = (
                probe.replacing(self._data, np.where(one, values, np.resize(example, values.shape)))
                for one in allowed
            )
            found += next(([one] for one in narrowed if self.subject.attempt(one)), [])
        return found

    def _keeps_apart(self, probe: Probe, slots: Collection[int]) -> bool:
        """Whether the result has the shape of these inputs, and moving some elements moves only their own."""
        subject, shape = self.subject, probe.arrays[min(slots)].shape
        run = subject.attempt(probe)
        if run is None or run.shapes != [shape]:
            return False
        half = np.random.default_rng(3).random(shape) < 0.5
        has_moved = False
        for moves, factor, shift in ((half, 0.7, 0), (~half, 0.9, 0), (half, -2.3, 0.4), (~half, 3.1, 0.6)):
            moved, stays = probe, ~np.ravel(moves)
            for slot in (slot for slot in slots if subject.slots[slot].is_float):
                values = probe.arrays[slot]
                moved = moved.replacing(slot, np.where(moves, factor * values + shift, values))
            if other := subject.attempt(moved):
                has_moved = True
                if other.shapes != [shape] or not np.array_equal(
                    run.values[stays], other.values[stays], True
                ):
                    return False
        return has_moved


def intervals_around(points: Array) -> tuple[Array, Array]:
    """An interval around each point. They are narrow, wide and across zero in turn."""
    size = np.where(points == 0, 1, np.abs(points))
    below = np.resize([0.031, 0.29, 0.87, 0.11, 1.37, 0.53], points.size) * size
    above = np.resize([0.043, 0.37, 0.13, 4.7, 0.71, 1.9], points.size) * size
    return points - below, points + above


def _cells(count: int) -> tuple[Array, Array]:
    """Intervals that cover the data's range several times over, and whose ends are no round numbers."""
    lows, highs = [], []
    for shift in (0.137, 0.391, 0.659, 0.883):
        even = (np.arange(-41, 41) + shift) * 0.107
        growing = 1e-5 * 1.31 ** (np.arange(87) + shift)
        for ends in (even, growing, -growing[::-1], np.array([-growing[0], 1.3 * growing[0]])):
            lows.append(ends[:-1])
            highs.append(ends[1:])
    return np.resize(np.concatenate(lows), count), np.resize(np.concatenate(highs), count)


def _shortest(low: Array, high: Array) -> Array:
    """The decimal with the fewest digits in each interval."""
    middle = (low + high) / 2
    size, found = np.floor(np.log10(np.abs(middle))), middle
    for count in range(6, 0, -1):
        unit = 10.0 ** (size + 1 - count)
        short = np.rint(middle / unit) * unit
        # A threshold that was rounded to float32 lies a little to one side of its decimal.
        found = np.where(np.abs(short - middle) <= (high - low) / 2 + 1e-7 * np.abs(middle), short, found)
    return np.where((low <= 0) & (high >= 0), 0, found)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))
