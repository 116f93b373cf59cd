"""Compares gradients with finite differences, and tells a fault from a surrogate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.errors import GradsmithError
from gradsmith.tools.check import lines, sampling
from gradsmith.tools.check.faults import surrogates
from gradsmith.tools.check.faults.conduct import rule_line
from gradsmith.tools.check.findings import Findings, Spot, located, number, simplest
from gradsmith.tools.check.lines import Lines
from gradsmith.tools.check.opening import Bench, name_of
from gradsmith.tools.check.probes import BROADCAST, Probes, intervals_around
from gradsmith.tools.check.rule_calls import Part
from gradsmith.tools.check.runs import EPSILON, Failure, Probe, weights
from gradsmith.tools.check.subject import Subject

# Multiples of dy. A rule need not be linear in it.
_FACTORS = (1.0, -1.0, 2.5)
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = {"float64": 1e-5, "float32": 1e-4}
# Where each element takes calls of its own: how many are screened in all, and how many suspects are examined.
_SCREENED = 240
_EXAMINED = 4
_MOST_PARTS = 8


class Difference(NamedTuple):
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


def check_first_order(probes: Probes, parts: Sequence[Part], bench: Bench, findings: Findings) -> None:
    subject = probes.subject
    runs = probes.runs
    moving = {slot for _, run in runs for slot, one in run.gradients.items() if np.nan_to_num(one).any()}
    if runs and not moving:
        fix = "Look for a `detach`, a cast to an integer or a step such as `round`, and give it a rule."
        findings.add(
            "zero-grad", rule_line(subject), "No input gets a gradient at any point that was tried.", fix
        )
    has_rule = any(run.seen.rules for _, run in runs)
    part = None
    for slot in subject.wanted:
        verdict = _judge(probes, slot)
        findings.compared[slot] = verdict.compared
        if findings.has("ignores-grad", slot) or findings.has("late-parameter", subject.slots[slot].name):
            continue
        is_starved = has_rule and subject.slots[slot].is_state and slot not in moving
        is_absent = all(slot not in run.gradients for _, run in runs)
        if is_starved and (verdict.wrong or (is_absent and _matters(probes, slot))):
            _report_starved(subject, slot, findings)
            continue
        if verdict.wrong is None:
            if verdict.on_flat is not None:
                findings.stepped.add(slot)
                _report_surrogate(subject, slot, verdict.on_flat, "only where the value is flat", findings)
        elif slot not in moving and moving:
            _report_surrogate(subject, slot, verdict.wrong, "in that there is none, as for a bound", findings)
        elif deed := surrogates.shaping(probes, slot):
            how = f"on purpose: the value is that input itself, and the rule {deed}"
            _report_surrogate(subject, slot, verdict.wrong, how, findings)
        elif _jumps(probes, slot, verdict.wrong):
            findings.stepped.add(slot)
            _report_surrogate(
                subject, slot, verdict.wrong, "along an input on which the value jumps", findings
            )
        elif part := (_surrogate_part(subject, parts, bench) if part is None else part):
            _report_surrogate(subject, slot, verdict.wrong, f"through the surrogate of `{part}`", findings)
        else:
            _report_wrong(subject, slot, verdict.wrong, findings)


def note_if_unjudged(subject: Subject, findings: Findings) -> None:
    """So that a report with no error is not taken for a pass."""
    if not findings.compared.total():
        message = "Finite differences gave no verdict at any point, so no gradient was judged."
        fix = "Give examples in float32 on which it is finite, and draw any noise from the global generator."
        findings.add("unsupported", subject.name, message, fix, about="unjudged")


def check_second_order(probes: Probes, findings: Findings) -> None:
    """The data's gradient is judged as if it were the value. A double backward that raises is not silent."""
    subject = probes.subject
    if subject.data not in subject.wanted or "wrong-second-order" in findings.ignored:
        return
    if any(finding.severity == "error" for finding in findings.found.values()):
        return
    # Where an inner surrogate's result is used again, double backward rightly goes through the surrogate.
    if subject.opened.rule is None and any(code == "surrogate" for code, _ in findings.found):
        return
    first = replace(subject, gradient_of=subject.data)
    if not first.attempt(first.example, weights):
        return
    for slot in (slot for slot in subject.wanted if not subject.slots[slot].is_state):
        if (found := _judge(probes, slot, first).wrong) is not None:
            data = subject.slots[subject.data or 0].name
            message = f"Double backward is silently wrong. With the gradient of `{data}` as the value: "
            message += "a" + _evidence(subject, slot, found)[1:]
            fix = (
                "Compute the gradient from saved inputs or results, or mark the rule `@once_differentiable`."
            )
            findings.add("wrong-second-order", rule_line(subject), message, fix)
            return


def is_right(probes: Probes, slot: int) -> bool:
    verdict = _judge(probes, slot)
    return verdict.wrong is None and verdict.compared > 0


def _judge(probes: Probes, slot: int, subject: Subject | None = None) -> GradientVerdict:
    verdict = GradientVerdict()
    for along in _lines(probes, slot, subject or probes.subject):
        latest = _judge_wide(along) if along.is_wide else _judge_narrow(along)
        verdict = GradientVerdict(
            verdict.compared + latest.compared, latest.wrong, verdict.on_flat or latest.on_flat
        )
        if verdict.wrong is not None:
            break
    return verdict


def _lines(probes: Probes, slot: int, subject: Subject) -> Iterator[Lines]:
    is_wide = probes.wide is not None and slot in probes.wide.wide
    chosen = [*probes.sweeps, probes.ordinary[0]] if is_wide else probes.ordinary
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
    """Screens with one cheap estimate, and examines the worst."""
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
    """Which results change when the whole of one input is moved a little."""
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


def _jumps(probes: Probes, slot: int, wrong: Difference) -> bool:
    subject = probes.subject
    if probes.wide is not None and slot in probes.wide.wide:
        probe = probes.wide if slot == subject.data else probes.sweeps[0]
        return bool(probes.search(probe._replace(dtype=probes.precise), slot)[1].found.any())
    others = [probe._replace(dtype=probes.precise) for probe in probes.ordinary]
    (zeros,) = np.nonzero(others[0].arrays[slot].ravel() == 0)
    if zeros.size and lines.jumps_here(Lines(subject, others[0], slot, zeros[:12])).any():
        return True
    for probe in (wrong.probe, *others[-2:]):
        size = probe.arrays[slot].size
        elements = np.resize([wrong.element % size, *np.random.default_rng(0).integers(size, size=2)], 6)
        along = Lines(subject, probe, slot, np.sort(elements))
        low, high = intervals_around(along.start)
        # The last goes across zero and the first few integers.
        low[-1], high[-1] = min(along.start[-1], -2.19), max(along.start[-1], 2.73)
        if lines.jumps(along, low, high).found.any():
            return True
    return False


def _matters(probes: Probes, slot: int) -> bool:
    subject = probes.subject
    for probe in (*probes.sweeps, *probes.ordinary):
        moved = probe.replacing(slot, 1.3 * probe.arrays[slot] + 0.1)
        before, after = subject.attempt(probe), subject.attempt(moved)
        if before and after and not np.array_equal(before.values, after.values, equal_nan=True):
            return True
    return False


def _surrogate_part(subject: Subject, parts: Sequence[Part], bench: Bench) -> str:
    """The name of an op inside the subject that has a surrogate, if no op inside it is wrong.

    Later layers mix its flat results with others, so that finite differences of the whole cannot tell.
    """
    found = ""
    for name, called in list({name_of(one.call.op): one for one in parts}.items())[:_MOST_PARTS]:
        if name == subject.name:
            continue
        findings = Findings(())
        try:
            part = sampling.smaller(sampling.whole(called, subject.framework, bench))
        except GradsmithError:
            continue
        if part.attempt(part.example, weights):
            check_first_order(Probes(part), [], bench, findings)
        codes = {code for code, _ in findings.found}
        if "wrong-grad" in codes:
            return ""
        found = found or (name if "surrogate" in codes else "")
    return found


def _evidence(subject: Subject, slot: int, found: Difference) -> str:
    dy = f"dy = {number(found.factor)}" if slot in found.probe.wide else "a random dy"
    start = located(subject, found.probe, slot, found.element, dy)
    return f"{start} is {found.got + 0:.5g}, and finite differences give {found.expected + 0:.5g}."


def _report_wrong(subject: Subject, slot: int, found: Difference, findings: Findings) -> None:
    fix = 'Derive the rule again. If it is meant to differ, pass `ignore=["wrong-grad"]`.'
    # A finding about one layout or use gives way to this one.
    findings.found.pop(("wrong-grad", slot), None)
    findings.add(
        "wrong-grad",
        rule_line(subject),
        _evidence(subject, slot, found),
        fix,
        about=slot,
        at=Spot(found.probe, slot, found.element),
    )


def _report_surrogate(subject: Subject, slot: int, found: Difference, how: str, findings: Findings) -> None:
    message = f"The gradient of `{subject.slots[slot].name}` differs from the derivative {how}."
    # One note serves for all the parameters of a model.
    about = how if subject.slots[slot].is_state else slot
    fix = "Nothing, if that is intended. To verify it, pass a reference as `against`."
    findings.add(
        "surrogate", rule_line(subject), f"{message} {_evidence(subject, slot, found)}", fix, about=about
    )


def _report_starved(subject: Subject, slot: int, findings: Findings) -> None:
    name = subject.slots[slot].name
    message = f"The result depends on the parameter `{name}`, but the rule gives it no gradient."
    fix = (
        "Pass it as an argument of the Function or Cell that has the rule, and return its gradient. If it is "
        "not meant to learn, make it a buffer or freeze it."
    )
    findings.add("bypassed-rule", rule_line(subject), message, fix, about=slot)
