"""Faults in gradients of first and second order, and the reasons that make a difference a surrogate."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradsmith.tools.check import lines
from gradsmith.tools.check.faults import surrogates
from gradsmith.tools.check.faults.blaming import is_ours, rule_line
from gradsmith.tools.check.faults.judging import Difference, judge, screen
from gradsmith.tools.check.findings import Findings, Spot, located, number
from gradsmith.tools.check.lines import Lines
from gradsmith.tools.check.probes import Probes, intervals_around
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import Subject


class Inside(NamedTuple):
    """The verdict on the ops inside a subject.

    Later layers mix the flat results of a surrogate with others, so finite differences of the whole cannot
    tell it from a fault.
    """

    is_wrong: bool
    # The end of a sentence that names what makes the gradient differ on purpose, if anything does.
    reason: str


def check_first_order(probes: Probes, inside: Callable[[], Inside], findings: Findings) -> None:
    subject, runs = probes.subject, probes.runs
    moving = {slot for _, run in runs for slot, one in run.gradients.items() if np.nan_to_num(one).any()}
    if runs and not moving:
        fix = "Look for a `detach`, a cast to an integer or a step such as `round`, and give it a rule."
        findings.add(
            "zero-grad", rule_line(subject), "No input gets a gradient at any point that was tried.", fix
        )
    has_rule = any(run.seen.rules for _, run in runs)
    for slot in subject.wanted:
        given, verdict = subject.slots[slot], judge(probes, slot)
        findings.compared[slot] = verdict.compared
        if findings.has("ignores-grad", slot) or findings.has("late-parameter", given.name):
            continue
        is_starved = has_rule and given.is_state and slot not in moving
        is_absent = all(slot not in run.gradients for _, run in runs)
        if is_starved and (verdict.wrong or (is_absent and surrogates.matters(probes, slot))):
            _report_starved(subject, slot, findings)
        elif verdict.wrong is None:
            if verdict.on_flat is not None:
                findings.stepped.add(slot)
                _report_surrogate(subject, slot, verdict.on_flat, "only where the value is flat", findings)
        elif slot not in moving and moving and given.is_weight:
            _report_unlearnt(subject, slot, verdict.wrong, findings)
        elif slot not in moving and moving:
            _report_surrogate(subject, slot, verdict.wrong, "in that there is none, as for a bound", findings)
        elif how := _reason(probes, slot, verdict.wrong, inside, findings):
            _report_surrogate(subject, slot, verdict.wrong, how, findings)
        else:
            _report_wrong(subject, slot, verdict.wrong, findings)


def _reason(
    probes: Probes, slot: int, wrong: Difference, inside: Callable[[], Inside], findings: Findings
) -> str:
    """The end of a sentence that says why a gradient differs on purpose, or "" if there is no such reason."""
    if deed := surrogates.shaping(probes, slot):
        return f"on purpose: the value is that input itself, and the rule {deed}"
    if _jumps(probes, slot, wrong):
        findings.stepped.add(slot)
        return "along an input on which the value jumps"
    if inside().is_wrong:
        return ""
    if not inside().reason and (name := surrogates.updated_buffer(probes, slot)):
        return f"through `{name}`, which forward updates from it and then uses as a constant"
    return inside().reason


def check_real_size(probes: Probes, findings: Findings) -> None:
    """Compares the findings on a sample of an op's arguments with what holds for the whole of them."""
    subject = probes.subject
    for slot in subject.wanted:
        if (slot, "wrong-grad") in findings.spots:
            # A rule may hold a size as a constant, and so be right for the real tensors alone.
            verdict = judge(probes, slot)
            if verdict.wrong is None and verdict.compared:
                old = findings.withdraw("wrong-grad", slot)
                message = f"It is right for the real shapes, and not for smaller ones. {old.message}"
                findings.add(
                    "unsupported", old.where, message, "Nothing, unless they can change.", about=slot
                )
            continue
        # Or it may go wrong only beyond the first group or block.
        is_clean = not subject.slots[slot].is_state and all(about != slot for _, about in findings.found)
        if is_clean and (wrong := screen(probes, slot)) and not _jumps_near(probes, slot, wrong):
            _report_wrong(subject, slot, wrong, findings)


def note_if_unjudged(subject: Subject, findings: Findings) -> None:
    """Adds a note if no gradient was judged, so that a report with no error is not taken for a pass."""
    if not findings.compared.total():
        message = "Finite differences gave no verdict at any point, so no gradient was judged."
        fix = "Give examples in float32 on which it is finite, and draw any noise from the global generator."
        findings.add("unsupported", subject.name, message, fix, about="unjudged")


def check_second_order(probes: Probes, findings: Findings) -> None:
    """Judges the data's gradient as if it were the value. A double backward that raises is no fault."""
    subject = probes.subject
    if subject.data not in subject.wanted or "wrong-second-order" in findings.ignored:
        return
    if any(finding.severity == "error" for finding in findings.found.values()):
        return
    # Where an inner surrogate's result is used again, double backward rightly goes through the surrogate.
    if subject.opened.rule is None and findings.has_any("surrogate"):
        return
    # gradsmith derives the second order of its own ops from their rules.
    rules = [rule for _, run in probes.runs[:1] for rule in run.seen.rules]
    if subject.opened.op is not None or (rules and all(map(is_ours, rules))):
        return
    first = replace(subject, gradient_of=subject.data)
    if not first.attempt(first.example, weights):
        return
    for slot in (slot for slot in subject.wanted if not subject.slots[slot].is_state):
        if (found := judge(probes, slot, first).wrong) is not None:
            data = subject.slots[subject.data or 0].name
            message = f"Double backward is silently wrong. With the gradient of `{data}` as the value: "
            message += "a" + _evidence(subject, slot, found)[1:]
            fix = (
                "Compute the gradient from saved inputs or results, or mark the rule `@once_differentiable`."
            )
            findings.add("wrong-second-order", rule_line(subject), message, fix)
            return


def _jumps(probes: Probes, slot: int, wrong: Difference) -> bool:
    """Whether the value jumps anywhere along this slot."""
    if probes.wide is None or slot not in probes.wide.wide:
        return _jumps_near(probes, slot, wrong)
    probe = probes.wide if slot == probes.subject.data else probes.sweeps[0]
    if probes.search(probe._replace(dtype=probes.precise), slot)[1].found.any():
        return True
    # A weight of zero in the example hides the jumps of whatever it multiplies.
    return any(wrong.probe.arrays is one.arrays for one in probes.varied) and _jumps_near(probes, slot, wrong)


def _jumps_near(probes: Probes, slot: int, wrong: Difference) -> bool:
    """Whether the value jumps along the element of a difference, or along one of a few others."""
    subject, others = probes.subject, [probe._replace(dtype=probes.precise) for probe in probes.ordinary]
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
    fix = "Nothing, if that is intended. To verify it, give `gs.check` a reference as `against`."
    findings.add(
        "surrogate", rule_line(subject), f"{message} {_evidence(subject, slot, found)}", fix, about=about
    )


def _report_unlearnt(subject: Subject, slot: int, found: Difference, findings: Findings) -> None:
    name = subject.slots[slot].name
    message = f"The model passes a trainable parameter as `{name}`, and the rule gives it no gradient."
    fix = "Return its gradient. If it is not meant to learn from this op, detach it or make it a buffer."
    findings.add(
        "zero-grad", rule_line(subject), f"{message} {_evidence(subject, slot, found)}", fix, about=slot
    )


def _report_starved(subject: Subject, slot: int, findings: Findings) -> None:
    name = subject.slots[slot].name
    message = f"The result depends on the parameter `{name}`, but the rule gives it no gradient."
    fix = (
        "Pass it as an argument of the Function or Cell that has the rule, and return its gradient. If it is "
        "not meant to learn, make it a buffer or freeze it."
    )
    findings.add("bypassed-rule", rule_line(subject), message, fix, about=slot)
