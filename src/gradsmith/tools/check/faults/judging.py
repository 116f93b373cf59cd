"""The comparison of one slot's gradient with finite differences."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.check import lines
from gradsmith.tools.check.findings import simplest
from gradsmith.tools.check.lines import Lines
from gradsmith.tools.check.probes import BROADCAST, Probes
from gradsmith.tools.check.runs import EPSILON, Failure, Probe, weights
from gradsmith.tools.check.subject import Subject

# Multiples of dy. A rule need not be linear in it.
_FACTORS = (1.0, -1.0, 2.5)
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = {"float64": 1e-5, "float32": 1e-4}
# Where each element takes calls of its own: how many are screened in all, and how many suspects are examined.
_SCREENED = 240
_EXAMINED = 4
# An example with more elements than this is also screened as a whole.
_FEW = 16


class Difference(NamedTuple):
    """One element at which the rule, given `factor` times dy, differs from finite differences."""

    probe: Probe
    element: int
    factor: float
    expected: float
    got: float


class GradientVerdict(NamedTuple):
    """The outcome of judging the gradient of one slot."""

    compared: int = 0
    wrong: Difference | None = None
    on_flat: Difference | None = None


def judge(probes: Probes, slot: int, subject: Subject | None = None) -> GradientVerdict:
    """The verdict on one slot. `subject` takes the place of the probes' own, for a second order."""
    verdict = GradientVerdict()
    for along in _lines(probes, slot, subject or probes.subject):
        latest = _judge_wide(along) if along.is_wide else _judge_narrow(along)
        verdict = GradientVerdict(
            verdict.compared + latest.compared, latest.wrong, verdict.on_flat or latest.on_flat
        )
        if verdict.wrong is not None:
            return verdict
    return verdict if verdict.on_flat or subject else verdict._replace(wrong=screen(probes, slot))


def screen(probes: Probes, slot: int) -> Difference | None:
    """A wrong gradient at any element of the example, such as the last of a block. It takes few calls."""
    subject = probes.subject
    if subject.slots[slot].example.size <= _FEW or not probes.precise or probes.is_unrepeatable:
        return None
    probe = subject.example._replace(dtype=probes.precise)
    element = lines.suspect(subject, probe, slot)
    return None if element is None else _judge_narrow(Lines(subject, probe, slot, np.array([element]))).wrong


def _lines(probes: Probes, slot: int, subject: Subject) -> Iterator[Lines]:
    is_wide = probes.wide is not None and slot in probes.wide.wide
    chosen = [*probes.sweeps, probes.ordinary[0]] if is_wide else probes.ordinary
    chosen = [*chosen, *probes.varied]
    if subject.gradient_of is None:
        chosen = [*chosen, *(one for one in probes.broadcasts if one.arrays[slot].shape != BROADCAST)]
    # A large subject is slow, so it gets fewer points.
    budget = _SCREENED / len(subject.wanted) / len(chosen) * min(1, 1e5 / subject.size)
    for count, probe in enumerate(chosen if probes.precise and not probes.is_unrepeatable else ()):
        size = probe.arrays[slot].size
        most = size if slot in probe.wide else _EXAMINED if is_wide else max(3, int(budget))
        elements = np.sort(np.random.default_rng(count).permutation(size)[:most])
        try:
            if size:
                yield Lines(subject, probe._replace(dtype=probes.precise), slot, elements)
        except Failure:
            continue


def _judge_wide(along: Lines) -> GradientVerdict:
    gradients = [along.gradient(along.start, factor) for factor in _FACTORS]
    slopes = lines.slopes(along)
    best, is_flat = slopes.best, slopes.flat_for > 0
    largest = np.nanmax(np.abs([*best, *np.nan_to_num(gradients[0], posinf=0, neginf=0)]))
    slack = _ABSOLUTE_TOLERANCE[along.dtype] * (min(largest, 1) if along.is_wide else largest)
    # A part that is computed in float32 does not move at all under short steps.
    hidden = 2 * EPSILON["float32"] * min(largest, 1) / slopes.longest
    tolerance = 8 * slopes.error + _RELATIVE_TOLERANCE * np.abs(slopes.slope) + slack + hidden
    is_usable = slopes.error < 0.1 * np.abs(slopes.slope)
    # Close to zero, a rule may rightly differ by the epsilon that guards a division.
    size = np.abs(along.start)
    is_judged = ~is_flat & ~np.isnan(best) & ((size == 0) | (size >= 0.01 * min(np.median(size), 1)))
    verdict = GradientVerdict(int(np.sum(is_flat | ~np.isnan(best))))
    for factor, gradient in zip(_FACTORS, gradients, strict=True):
        unit = gradient / factor
        agrees = (is_usable & (np.abs(unit - slopes.slope) <= tolerance)).any(0) | ~np.isfinite(unit)
        is_visible = (np.abs(unit) > slack) & (
            np.abs(unit) * slopes.flat_for > 4 * EPSILON["float32"] * along.size
        )
        on_flat, wrong = ~agrees & is_flat & is_visible, ~agrees & is_judged
        if on_flat.any() and verdict.on_flat is None:
            verdict = verdict._replace(on_flat=_difference(along, on_flat, factor, 0 * unit, gradient))
        if wrong.any():
            # Noise that no seed controls gives another gradient each time.
            for _ in range(2):
                wrong &= np.isclose(along.gradient(along.start, factor), gradient, rtol=1e-4, atol=slack)
            # Rounding errors can agree by chance, but not at two points.
            beside = along.starting_at(along.start + along.step(3e-4))
            wrong &= np.abs(lines.slopes(beside).best - best) < np.abs(unit - best) / 4
            if along.subject.gradient_of is not None:
                # No framework promises a second derivative at the point where an `abs` turns.
                wrong &= (
                    np.abs(beside.gradient(beside.start, factor) / factor - best) > np.abs(unit - best) / 2
                )
        if wrong.any():
            return verdict._replace(wrong=_difference(along, wrong, factor, factor * best, gradient))
    return verdict


def _judge_narrow(along: Lines) -> GradientVerdict:
    """The verdict where each element takes calls of its own. One cheap estimate picks those to examine."""
    rough = along.rough_slope()
    units = np.array([along.gradient(along.start, factor) / factor for factor in _FACTORS])
    excess = np.nan_to_num(np.abs(units - rough).max(0) - _RELATIVE_TOLERANCE * np.abs(rough), posinf=0)
    order = [index for index in np.argsort(-excess, kind="stable") if excess[index] > 0]
    suspects = [*[i for i in order if rough[i]][:_EXAMINED], *[i for i in order if not rough[i]][:1]]
    verdict = GradientVerdict(int(np.isfinite(rough).sum()) - len(order))
    if not suspects:
        return verdict
    subject, probe, slot, elements = along.subject, along.probe, along.slot, along.elements[suspects]
    closer = _judge_wide(Lines(subject, probe, slot, elements))
    if closer.wrong is not None and not (moving := _moving(subject, probe, slot)).all():
        # The gradient may differ only through results that are flat, beside others that are not.
        rest = _judge_wide(Lines(subject, probe, slot, elements, moving))
        closer = closer if rest.wrong else closer._replace(wrong=None, on_flat=closer.wrong)
    return closer._replace(compared=verdict.compared + closer.compared)


def _moving(subject: Subject, probe: Probe, slot: int) -> Array:
    """The results that change when the whole of one input is moved a little."""
    array = probe.arrays[slot]
    step = 1e-4 * (np.abs(array) + 0.1) * np.random.default_rng(0).uniform(1, 2, array.shape)
    moved = probe.replacing(slot, array + step * weights(array.size).reshape(array.shape))
    before, after = subject.run(probe), subject.attempt(moved)
    is_comparable = after is not None and after.shapes == before.shapes
    return np.asarray(before.values != after.values) if after and is_comparable else np.ones(1, bool)


def _difference(along: Lines, failing: Array, factor: float, expected: Array, got: Array) -> Difference:
    # Among those that are plainly off, if there are any.
    plain = failing & (np.abs(got - expected) > 0.05 * np.abs(expected) + 0.01)
    at = simplest(plain if plain.any() else failing, along.start)
    return Difference(along.probe, int(along.elements[at]), factor, expected[at], got[at])
