"""The comparison of a subject with a reference, which may be in another framework."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.check.faults.blaming import forward_line, rule_line
from gradsmith.tools.check.findings import Findings, Spot, digits, element, number, shown, simplest
from gradsmith.tools.check.opening import Reference
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.runs import EPSILON, Dy, Probe, ProbeRun, weights

# Relative, and absolute for results of size 1.
_TOLERANCES = {
    "float64": (1e-5, 1e-6),
    "float32": (1e-4, 1e-5),
    "float16": (8e-3, 4e-3),
    "bfloat16": (6e-2, 3e-2),
}
# How far the data is moved to get off an edge, in units of its precision.
_NUDGES = (-16, 16, -5, 7)
# Random ops are compared over this many draws, and their distributions at this many elements.
_DRAWS, _MOST_SPREADS = 48, 512
# In standard deviations of the statistic. Equal distributions pass it less than once in 10,000 tries.
_UNLIKE = 12

# None for the value, or a slot for its gradient.
Quantity = int | None


class Mismatch(NamedTuple):
    """A difference from the reference. One at an edge goes away when the data is moved a little."""

    quantity: Quantity
    is_edge: bool
    evidence: str
    spot: Spot | None = None


def check_against(probes: Probes, reference: Reference, findings: Findings) -> None:
    subject = probes.subject
    for quantity, is_edge, evidence, spot in mismatches(probes, reference):
        what = "value" if quantity is None else f"gradient of `{subject.slots[quantity].name}`"
        extent = " only at edges" if is_edge else ""
        message = f"The {what} differs from that of `{reference.subject.name}`{extent}. {evidence}"
        fix = (
            "Compare `>` with `>=`, the rounding of ties and the sign of 0 in the two."
            if is_edge
            else "Compare the two formulas and their constants at this input."
        )
        where = forward_line(subject) if quantity is None else rule_line(subject)
        code = "value-mismatch" if quantity is None else "grad-mismatch"
        findings.add(code, where, message, fix, about=quantity, at=spot)


def mismatches(probes: Probes, reference: Reference, both_ways: bool = False) -> list[Mismatch]:
    """At most one mismatch for the value and for each gradient. It is at an edge only if no other is found.

    The subject may be finite where the reference is not, unless they must agree `both_ways`.
    """
    got, expected = (one.run(one.example).shapes for one in (probes.subject, reference.subject))
    if got != expected:
        return [Mismatch(None, False, f"The shapes of its results are {got}, and should be {expected}.")]
    found: dict[Quantity, Mismatch] = {}
    comparer = _Comparer(probes, reference, both_ways)
    for probe in comparer.probes():
        for dy in (np.ones, _minus_ones, weights) if probe.wide else (weights, _minus_weights):
            for mismatch in comparer.at(probe, dy):
                if mismatch.quantity not in found or found[mismatch.quantity].is_edge > mismatch.is_edge:
                    found[mismatch.quantity] = mismatch
    return list(found.values())


def run_beside(reference: Reference, probe: Probe, dy: Dy, seed: int = 0) -> ProbeRun | None:
    return reference.subject.attempt(_translated(reference, probe), dy, seed)


def _translated(reference: Reference, probe: Probe) -> Probe:
    arrays = []
    for source, slot in zip(reference.sources, reference.subject.slots, strict=True):
        array = slot.example if source is None else probe.arrays[source]
        arrays.append(array.reshape(slot.example.shape) if slot.is_state else array)
    return Probe(tuple(arrays), probe.dtype)


def _minus_ones(size: int) -> Array:
    return -np.ones(size)


def _minus_weights(size: int) -> Array:
    return -weights(size)


class _Pair(NamedTuple):
    """One quantity, as the subject and the reference give it."""

    got: Array
    expected: Array
    # How far apart chance alone may put them.
    chance: Array | float = 0.0
    # For means, the draws of both sides: one row for each seed.
    draws: tuple[Array, Array] | None = None


class _Comparer:
    """The comparison of one subject with its reference, a probe at a time."""

    def __init__(self, probes: Probes, reference: Reference, both_ways: bool):
        self._both_ways = both_ways
        self.subject, self.reference, self._probes = probes.subject, reference, probes
        other = reference.subject
        self.other = Probes(other)
        dtypes = {slot.dtype for slot in (*self.subject.slots, *other.slots) if slot.is_float}
        dtypes |= {
            name for one in (self.subject, other) for name in one.run(one.example).dtypes if name in EPSILON
        }
        self.coarsest = max(dtypes, key=EPSILON.__getitem__)
        self.is_random = probes.is_random or self.other.is_random
        # Our slot -> the reference's. State goes by its name and shape.
        self.slots = {
            source: i for i, source in enumerate(reference.sources) if source in self.subject.wanted
        }
        theirs = {
            (slot.name, slot.example.shape): i
            for i, slot in enumerate(other.slots)
            if slot.is_state and slot.wanted
        }
        for position in self.subject.wanted:
            slot = self.subject.slots[position]
            if slot.is_state and (slot.name, slot.example.shape) in theirs:
                self.slots[position] = theirs[slot.name, slot.example.shape]

    def probes(self) -> Iterator[Probe]:
        """The subject's probes, and the jumps and kinks of the reference, which the subject may lack."""
        ours, wide = self._probes, self._probes.wide
        found = (
            [*ours.sweeps, ours.ordinary[0]]
            if self.is_random
            else [*ours.all(), *ours.steps, *ours.broadcasts]
        )
        data, theirs = self.subject.data, self.reference.subject.data
        if wide is not None and data is not None and theirs is not None and not self.is_random:
            edges = [edge.arrays[theirs] for edge in (*self.other.edges, *self.other.steps)]
            found += [wide.replacing(data, np.resize(edge, wide.arrays[data].shape)) for edge in edges]
        # A reference that has weights of its own cannot follow when ours are varied.
        own = [i for i in range(len(self.subject.slots)) if i not in self.reference.sources]
        for probe in found:
            if any(probe.arrays[i] is not self.subject.slots[i].example for i in own):
                continue
            # Both get the very same numbers, though one may have to use a narrower dtype.
            arrays = list(probe.arrays)
            translated = _translated(self.reference, probe)
            for slot, source in enumerate(self.reference.sources):
                if source is not None:
                    exact = self.reference.subject.exact(translated, slot)
                    arrays[source] = exact.reshape(arrays[source].shape)
            yield probe._replace(arrays=tuple(arrays))

    def at(self, probe: Probe, dy: Dy) -> Iterator[Mismatch]:
        pairs = self._pairs(probe, dy)
        if any(self._differs(pair).any() for pair in pairs.values()) and self.is_random:
            pairs = self._means(probe, dy)
        nudged = None
        for quantity, pair in pairs.items():
            differs = self._differs(pair)
            if not differs.any():
                if pair.draws and (at := self._spreads_apart(*pair.draws)) is not None:
                    failing = np.arange(differs.size) == at
                    yield Mismatch(quantity, False, *self._evidence(probe, dy, quantity, pair, failing, True))
                continue
            nudged = nudged or [self._pairs(self._nudged(probe, ulps), dy) for ulps in _NUDGES]
            beside = [] if self.is_random else [one[quantity] for one in nudged if quantity in one]
            is_edge = differs & (len(beside) > 1)
            for other in beside[:2]:
                is_edge &= ~self._differs(other)
            # Where rounding the input moves the result as much, the two may both be right.
            is_shaky = np.zeros(differs.shape, bool)
            for other in beside:
                is_shaky |= np.abs(other.expected - pair.expected) >= np.abs(pair.got - pair.expected) / 4
            inside, on_edge = differs & ~is_edge & ~is_shaky, is_edge & self._is_exact(probe, differs.size)
            if inside.any() or on_edge.any():
                failing = inside if inside.any() else on_edge
                yield Mismatch(
                    quantity, not inside.any(), *self._evidence(probe, dy, quantity, pair, failing)
                )

    def _pairs(self, probe: Probe, dy: Dy, seed: int = 0) -> dict[Quantity, _Pair]:
        ours, theirs = self.subject.attempt(probe, dy, seed), run_beside(self.reference, probe, dy, seed)
        if ours is None or theirs is None or ours.shapes != theirs.shapes:
            return {}
        translated = _translated(self.reference, probe)
        pairs: dict[Quantity, _Pair] = {None: _Pair(ours.values, theirs.values)}
        for slot, other in self.slots.items():
            pairs[slot] = _Pair(
                ours.gradient(probe, slot).ravel(), theirs.gradient(translated, other).ravel()
            )
        return pairs

    def _means(self, probe: Probe, dy: Dy) -> dict[Quantity, _Pair]:
        draws = [self._pairs(probe, dy, seed) for seed in range(_DRAWS)]
        means = {}
        for quantity in draws[0]:
            got, expected = (
                np.array([one[quantity][side] for one in draws if quantity in one]) for side in (0, 1)
            )
            chance = 7 * np.sqrt((got.var(0) + expected.var(0)) / len(got))
            means[quantity] = _Pair(got.mean(0), expected.mean(0), chance, (got, expected))
        return means

    def _spreads_apart(self, got: Array, expected: Array) -> int | None:
        """The element whose draws differ most, if the two distributions differ, by their energy distance.

        Seeds are the only independent trials, since one draw may serve all elements, and both sides.
        """
        relative, absolute = _TOLERANCES[self.coarsest]
        both = np.concatenate([got, expected])
        spread, rounding = both.std(0), relative * np.abs(both).max(0) + absolute
        (noisy,) = np.nonzero(spread > 4 * rounding)
        noisy = noisy[:: 1 + noisy.size // _MOST_SPREADS]
        if not noisy.size:
            return None
        ours, theirs = (side[:, noisy] / spread[noisy] for side in (got, expected))
        across, within, beside = (
            np.abs(left[:, None] - right) for left, right in ((ours, theirs), (ours, ours), (theirs, theirs))
        )
        by_element = (across + across.swapaxes(0, 1) - within - beside)[np.triu_indices(len(got), 1)]
        by_pair = by_element.mean(1)
        is_sure = by_pair.sum() > _UNLIKE * np.linalg.norm(by_pair)
        is_plain = by_pair.mean() > 2 * np.mean(rounding[noisy] / spread[noisy])
        return int(noisy[np.argmax(by_element.mean(0))]) if is_sure and is_plain else None

    def _differs(self, pair: _Pair) -> Array:
        relative, absolute = _TOLERANCES[self.coarsest]
        is_known = np.isfinite(pair.expected)
        largest = np.max(np.abs(pair.expected), where=is_known, initial=0)
        # A sum may cancel, and so is only as accurate as its largest terms.
        wide = self._probes.wide
        is_one_each = wide is not None and pair.got.size >= wide.arrays[self.subject.data or 0].size
        size = min(largest, 1) if is_one_each else 10 * largest
        tolerance = relative * np.abs(pair.expected) + absolute * size + pair.chance
        differs = is_known & ~(np.abs(pair.got - pair.expected) <= tolerance)
        return np.asarray(differs | (~is_known & np.isfinite(pair.got)) if self._both_ways else differs)

    def _nudged(self, probe: Probe, ulps: int) -> Probe:
        data = self.subject.data
        if data is None:
            return probe
        values = probe.arrays[data]
        signs = 1 if probe.wide else weights(values.size).reshape(values.shape)
        step = max(EPSILON[self.coarsest], EPSILON["float32"]) * np.where(values == 0, 1e-2, np.abs(values))
        return probe.replacing(data, values + ulps * signs * step)

    def _is_exact(self, probe: Probe, size: int) -> Array | bool:
        """Where the data is a round number or a tie. At any other edge, rounding decides the side."""
        data = self.subject.data
        if data is None:
            return False
        values = self.subject.exact(probe, data).ravel()
        others = [self.subject.exact(probe, i).ravel() for i in range(len(probe.arrays)) if i != data]
        tied = np.concatenate([*others, self.subject.numbers]).astype(np.float32)
        is_exact = (digits(values) <= 4) | np.isin(np.abs(values).astype(np.float32), np.abs(tied))
        if probe.wide:
            return is_exact if values.size == size else bool(is_exact.all())
        return bool(is_exact.any())

    def _evidence(
        self, probe: Probe, dy: Dy, quantity: Quantity, pair: _Pair, failing: Array, of_spread: bool = False
    ) -> tuple[str, Spot | None]:
        subject = self.subject
        slot = quantity if quantity is not None else subject.data if probe.wide else None
        by = subject.data if slot in probe.wide else slot
        index = simplest(failing, pair.expected if by is None else probe.arrays[by])
        at, what = shown(subject, probe, slot, index), "it" if slot is not None else f"element {index}"
        if quantity is not None:
            at += f" and dy = {_at(dy, failing.size, index)}" if slot in probe.wide else " and a random dy"
            what = "it" if slot in probe.wide else f"that of {element(subject, probe, quantity, index)}"
        spot = None if slot is None else Spot(probe, slot, index)
        if of_spread and pair.draws:
            ours, theirs = (
                f"from {one.min():.3g} to {one.max():.3g} with a deviation of {one.std():.2g}"
                for one in (side[:, index] for side in pair.draws)
            )
            return f"At {at}, the means agree, but {what} ranges {ours}, and should range {theirs}.", spot
        mean = " on average" * self.is_random
        got, expected = number(pair.got[index] + 0), number(pair.expected[index] + 0)
        return f"At {at}, {what} is {got}{mean}, and should be {expected}.", spot


def _at(dy: Dy, size: int, index: int) -> str:
    return number(np.broadcast_to(dy(size) if callable(dy) else dy, size)[index])
