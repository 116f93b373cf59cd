"""Random draws: the noise that a reference is given while it is recorded, and its replay in a port.

A draw is kept in its standard form, uniform on (0, 1) or standard normal. Each framework's adapter scales
that by the range or rate that the model asks for, so a port's own range or rate is what gets tested.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from statistics import NormalDist

import numpy as np

from gradsmith.adapters.models import Array, NoiseKind
from gradsmith.tools.record.content import Draw

_STEPS = 2**23
_RADIUS = math.sqrt(-2 * math.log(0.5 / _STEPS))
_QUANTILE = np.frompyfunc(NormalDist().inv_cdf, 1, 1)
_ERFC = np.frompyfunc(math.erfc, 1, 1)


class Fresh:
    """The source of a recording's noise. It tells `keep` of each new draw."""

    def __init__(self, seed: int, keep: Callable[[NoiseKind, Array], None]):
        self._generator, self._keep = np.random.default_rng([seed, 1]), keep
        self._by_ticket: dict[Hashable, Array] = {}

    def __call__(self, kind: NoiseKind, shape: tuple[int, ...], ticket: Hashable) -> Array:
        key = kind, shape, ticket
        if key not in self._by_ticket:
            # Both u and 1 - u are exact in float32, so a port that makes a normal of u gets the same one.
            uniform = (self._generator.integers(0, _STEPS, shape) + 0.5) / _STEPS
            self._by_ticket[key] = np.asarray(_converted(uniform, "uniform", kind), np.float32)
            self._keep(kind, self._by_ticket[key])
        return self._by_ticket[key]


class Replay:
    """The source of a trial's noise: recorded draws in their order, each with the index of its call.

    `expected` are the draws that the trial's own code should make. `spare` are those of children, in case
    the port does their work itself. The draws at the positions in `mirrored` are reflected about their
    median: `u < 0.9` and `u > 0.1` are the same dropout, with opposite masks.

    A normal draw and a uniform one stand for each other at the same quantile. With `box_muller`, a normal
    draw and two uniform ones do, as in `gs.normal`.
    """

    def __init__(
        self,
        expected: Iterable[tuple[int, Draw]],
        spare: Iterable[tuple[int, Draw]],
        read: Callable[[str], Array],
        is_own: Callable[[int], bool],
        mirrored: Collection[int] = (),
        box_muller: bool = False,
    ):
        self._queues = [deque(sorted(some, key=lambda pair: pair[1].order)) for some in (expected, spare)]
        self._read, self._is_own, self._mirrored = read, is_own, mirrored
        self._box_muller = box_muller
        # The second half of a normal draw that has been split.
        self._angle: Array | None = None
        self._by_ticket: dict[Hashable, Array | None] = {}
        self._owners: list[int] = []
        self._has_misfit = False
        self.has_draws = any(self._queues)
        # Whether a draw had to be given another shape, which may have put its numbers in other places.
        self.is_reshaped = False
        self.has_other_kind = False

    def __call__(self, kind: NoiseKind, shape: tuple[int, ...], ticket: Hashable) -> Array | None:
        key = kind, shape, ticket
        if key not in self._by_ticket:
            self._by_ticket[key] = self._next(kind, shape)
        return self._by_ticket[key]

    def expect(self, owners: range) -> None:
        """Moves the spare draws of these calls among the expected ones, since the calls are to run."""
        expected, spare = self._queues
        if moved := [pair for pair in spare if pair[0] in owners]:
            merged = sorted([*expected, *moved], key=lambda pair: pair[1].order)
            self._queues = [deque(merged), deque(pair for pair in spare if pair[0] not in owners)]

    @property
    def count(self) -> int:
        return len(self._owners)

    @property
    def is_untouched(self) -> bool:
        """Whether there are draws to take, and the trial has asked for none."""
        return self.has_draws and not self._by_ticket

    @property
    def is_paired(self) -> bool:
        """Whether the trial has taken exactly the draws that its code made in the reference."""
        is_any_left = any(self._is_own(owner) for queue in self._queues for owner, _ in queue)
        return (
            not self._has_misfit
            and self._angle is None
            and not is_any_left
            and all(map(self._is_own, self._owners))
        )

    def _next(self, kind: NoiseKind, shape: tuple[int, ...]) -> Array | None:
        angle, self._angle = self._angle, None
        if angle is not None and (kind, shape) == ("uniform", angle.shape):
            return angle
        if angle is not None or (first := self._take(shape)) is None:
            self._has_misfit = True
            return None
        theirs, values = first
        self.has_other_kind |= theirs != kind
        if theirs == kind or not self._box_muller:
            return _converted(values, theirs, kind)
        if kind == "uniform":
            # This radius is exact in float32 and beyond every draw, so the angle can do the rest.
            self._angle = np.asarray(np.arccos(np.clip(values / _RADIUS, -1, 1)) / (2 * math.pi))
            return np.full(shape, 1 - 0.5 / _STEPS)
        second = self._take(shape)
        self._has_misfit |= second is None or second[0] != "uniform"
        return (
            None
            if second is None
            else np.asarray(np.sqrt(-2 * np.log1p(-values)) * np.cos(2 * math.pi * second[1]))
        )

    def _take(self, shape: tuple[int, ...]) -> tuple[NoiseKind, Array] | None:
        """The next recorded draw in this shape, unless it has another size."""
        for queue in self._queues:
            while queue and not self._is_own(queue[0][0]):
                queue.popleft()
            if queue:
                owner, draw = queue.popleft()
                if (values := self._read(draw.key).astype(np.float64)).size != math.prod(shape):
                    return None
                self.is_reshaped |= values.squeeze().shape != values.reshape(shape).squeeze().shape
                if self.count in self._mirrored:
                    values = -values if draw.kind == "normal" else 1 - values
                self._owners.append(owner)
                return draw.kind, np.reshape(values, shape)
        return None


def _converted(values: Array, kind: NoiseKind, wanted: NoiseKind) -> Array:
    """The same quantiles of the other distribution."""
    if kind == wanted:
        return np.asarray(values)
    if wanted == "normal":
        return np.asarray(_QUANTILE(np.clip(values, 0.5 / _STEPS, 1 - 0.5 / _STEPS)), np.float64)
    return np.asarray(_ERFC(-values / math.sqrt(2)) / 2, np.float64)
