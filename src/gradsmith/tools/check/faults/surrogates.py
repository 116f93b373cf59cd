"""The signs that a gradient differs from the derivative on purpose, and the test of its direction."""

import math
from contextlib import suppress

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo
from gradsmith.tools.check import lines
from gradsmith.tools.check.faults.blaming import rule_line
from gradsmith.tools.check.findings import Findings, Spot, located, number, simplest
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.runs import Probe, ProbeRun
from gradsmith.tools.check.subject import Subject

# How many stretches are tried, and at how many points the rule is integrated over each.
_STRETCHES, _POINTS = 8, 9
# The fewest points with a slope from which a rule is judged, and the share of them that it must follow.
_ENOUGH, _FOLLOWED = 20, 0.02
_FIX = (
    "Look for a minus sign, or a mask that is the wrong way round. Training moves this input the wrong way."
)


def shaping(probes: Probes, slot: int) -> str | None:
    """Words for what the rule does to dy, if the value is this input itself and the rule does not read it.

    Nobody gets the identity's derivative wrong by accident, so such an op exists for its rule.
    """
    subject, by_others = probes.subject, dict[object, Array]()
    for probe, run in probes.runs:
        if _dy_of_copy(subject.exact(probe, slot), run) is None:
            return None
        others = probe.arrays[slot].shape, *(id(one) for i, one in enumerate(probe.arrays) if i != slot)
        gradient = run.gradient(probe, slot)
        if not np.allclose(by_others.setdefault(others, gradient), gradient, rtol=1e-4, atol=0):
            return None
    probe, run = probes.runs[0]
    dy, gradient = _dy_of_copy(subject.exact(probe, slot), run), run.gradient(probe, slot).ravel()
    assert dy is not None
    factor = gradient[0] / dy[0]
    if np.allclose(gradient, factor * dy, rtol=1e-2, atol=0):
        scales = f"multiplies dy by {factor:.4g}"
        return "reverses dy" if factor == -1 else f"{scales}, which reverses it" if factor < 0 else scales
    if np.allclose(gradient, np.clip(dy, gradient.min(), gradient.max())):
        return f"clips dy to between {gradient.min():.4g} and {gradient.max():.4g}"
    return "changes dy in a way that does not depend on it"


def _dy_of_copy(given: Array, run: ProbeRun) -> Array | None:
    """The upstream gradient of the result that equals `given`, if there is one."""
    start = 0
    for size in map(math.prod, run.shapes):
        part, start = slice(start, start + size), start + size
        if (
            run.dy is not None
            and size == given.size
            and np.allclose(run.values[part], given.ravel(), 1e-5, 0)
        ):
            return run.dy[part]
    return None


def updated_buffer(probes: Probes, slot: int) -> str | None:
    """The name of a buffer that forward updates from this slot, and on which the value depends.

    Spectral norm and moving averages work so. Finite differences follow the update, and autograd must not.
    """
    subject, example = probes.subject, probes.subject.example
    if subject.opened.rule is not None or not subject.layers:
        return None
    values = example.arrays[slot]
    moved = example.replacing(slot, values * np.random.default_rng(8).uniform(0.7, 0.9, values.shape) + 0.01)
    first, second = (_buffers_after(subject, probe) for probe in (example, moved))
    changed = (i for i in first if i in second and not np.array_equal(first[i], second[i], equal_nan=True))
    return next((subject.slots[i].name for i in changed if matters(probes, i)), None)


def _buffers_after(subject: Subject, probe: Probe) -> dict[int, Array]:
    """The values of the state that does not learn, by slot, after one forward."""
    adapter = subject.adapter

    def members() -> list[object]:
        return [adapter.data_of(one, "") for layer in subject.layers for one in adapter.members(layer)]

    with suppress(Exception), Undo() as undo:
        tensors = subject.tensors(probe, undo)
        buffers = {
            id(slot.like if adapter.assigns_state else tensors[i]): i
            for i, slot in enumerate(subject.slots)
            if slot.is_state and slot.is_float and not slot.wanted
        }
        before = members()
        subject.call(tensors)
        pairs = zip(before, members(), strict=True)
        return {buffers[id(old)]: adapter.array(new) for old, new in pairs if id(old) in buffers}
    return {}


def matters(probes: Probes, slot: int) -> bool:
    """Whether the value depends on this slot at all."""
    subject = probes.subject
    for probe in (*probes.sweeps, *probes.ordinary):
        moved = probe.replacing(slot, 1.3 * probe.arrays[slot] + 0.1)
        before, after = subject.attempt(probe), subject.attempt(moved)
        if before and after and not np.array_equal(before.values, after.values, equal_nan=True):
            return True
    return False


def check_direction(probes: Probes, findings: Findings) -> None:
    """Looks for a surrogate that goes against the value. Any shape will do that broadly follows it.

    Only the data is judged: the rule for a scale, as in LSQ, rightly does not.
    """
    subject, slot = probes.subject, probes.subject.data
    if slot is None or slot not in findings.stepped or findings.has("ignores-grad", slot):
        return
    probe = (probes.wide or subject.example)._replace(dtype=probes.precise)
    if found := (_misses_the_slope(probes, slot) if probes.wide else None) or _goes_back(probes, probe, slot):
        spot, message = found
        findings.add("opposes-value", rule_line(subject), message, _FIX, at=spot)


def _misses_the_slope(probes: Probes, slot: int) -> tuple[Spot, str] | None:
    probe = probes.sweeps[0]._replace(dtype=probes.precise)
    along = lines.Lines(probes.subject, probe, slot, np.arange(probe.arrays[slot].size))
    slope, gradient = lines.slopes(along).best, along.gradient(along.start)
    has_slope = np.isfinite(slope) & np.isfinite(gradient)
    follows = has_slope & (slope * gradient > 0)
    if has_slope.sum() < _ENOUGH or follows.sum() > _FOLLOWED * has_slope.sum():
        return None
    at = simplest(has_slope & ~follows, along.start)
    start = located(probes.subject, probe, slot, at, "dy = 1")
    message = (
        f"Wherever the value has a slope, the rule is zero or has the other sign. "
        f"{start} is {gradient[at] + 0:.5g}, and the slope is {slope[at]:.5g}."
    )
    return Spot(probe, slot, at), message


def _goes_back(probes: Probes, probe: Probe, slot: int) -> tuple[Spot, str] | None:
    """Moves all the data a long way. With the value's change as dy, a sound rule's integral is positive."""
    subject, generator = probes.subject, np.random.default_rng(5)
    values = probe.arrays[slot]
    scale, against = max(1.0, float(np.abs(values).mean())), []
    for _ in range(_STRETCHES):
        low, high = (generator.normal(0, 1.5 * scale, values.shape).round(2) for _ in range(2))
        first, last = (subject.attempt(probe.replacing(slot, end)) for end in (low, high))
        if not first or not last or first.shapes != last.shapes:
            return None
        change = np.nan_to_num(last.values - first.values, posinf=0, neginf=0)
        terms = []
        for share in (np.arange(_POINTS) + 0.5) / _POINTS:
            point = probe.replacing(slot, low + share * (high - low))
            if not (run := subject.attempt(point, change)):
                return None
            terms.append(np.nan_to_num(run.gradient(point, slot), posinf=0, neginf=0) * (high - low))
        total, size = np.sum(terms), np.abs(terms).sum()
        if size and total > -0.1 * size:
            return None
        against += [(np.mean(terms, 0).ravel(), low, high, change)] if size else []
    if len(against) < _STRETCHES // 2:
        return None
    integrals, low, high, change = against[0]
    at, name = int(np.argmin(integrals)), subject.slots[slot].name
    message = f"Over wide stretches of `{name}`, the rule adds up to the opposite of the value's change."
    if probe.wide:
        sign = np.sign(high.flat[at] - low.flat[at])
        start, end = sorted([low.flat[at], high.flat[at]])
        message += (
            f" From {number(start)} to {number(end)} the value changes by {sign * change[at]:.3g}, and the "
            f"rule adds up to about {sign * integrals[at] / change[at]:.2g}."
        )
    return Spot(probe.replacing(slot, (low + high) / 2), slot, at), message
