"""Faults that show without any mathematics: exceptions, writes in place, and a dy that is ignored."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.adapters.checking import Forward, Overwrite
from gradsmith.adapters.models import Unreadable
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.tools.check import source
from gradsmith.tools.check.faults.blaming import forward_line, rule_line
from gradsmith.tools.check.faults.calling import OUTDATED
from gradsmith.tools.check.findings import Findings, Spot, located, number, shown, simplest
from gradsmith.tools.check.guessing import symptom_of
from gradsmith.tools.check.opening import name_of
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.rule_calls import rule_calls_of
from gradsmith.tools.check.runs import Dy, Failure, Probe, ProbeRun, weights
from gradsmith.tools.check.subject import LARGE, Subject

_FIXES = {
    "mutates-grad": "Work on a copy (`dy = dy.clone()`), or compute a new tensor (`dy * mask`).",
    "mutates-input": "Compute a new tensor. In torch, forward may call `ctx.mark_dirty(x)` and return `x`.",
    "grad-count": "Return one gradient for each argument of forward, with None for those that get none.",
    "missing-apply": "Call `Function.apply(x)` on the class, and make no instance.",
    "unreduced-grad": "Sum the gradient over the axes along which its input was broadcast.",
    "layout": "Use `reshape` in place of `view`, or call `contiguous()` first.",
    "frozen": "Return the result even if no gradient is needed, and None for each gradient that is not.",
    "unused": "Take None as the dy of a result that is not used, or keep `set_materialize_grads` on.",
    "crash": "Mend that line. If the op is not meant for this input, pass examples that it is meant for.",
}
# No sound op refuses a value with one of these.
_SLIPS = (NameError, AttributeError, ImportError)


def check_example(subject: Subject, findings: Findings) -> bool:
    """Whether the subject runs at all."""
    try:
        subject.run(subject.example, weights)
    except Failure as failure:
        _report_seen(subject, subject.example, failure.run, findings)
        old = [made.call for made in rule_calls_of(subject).made if made.call.rewrite and not made.call.fault]
        if old and isinstance(failure.error, AttributeError):
            message = f"{OUTDATED.format(name=name_of(old[0].op))} So it fails: {failure.summary}"
            findings.add(
                "crash", source.raising(failure.error) or subject.name, message, old[0].rewrite or ""
            )
        elif not findings.has_any("missing-apply"):
            report_failure(subject, subject.example, failure, findings)
        return False
    return True


def check_backward(probes: Probes, findings: Findings) -> None:
    subject = probes.subject
    check_overwrites(probes, findings)
    for probe, run in probes.runs:
        if any(probe is one for one in (*probes.sweeps, *probes.ordinary[:2])):
            others = [_audited(subject, probe, dy, findings) for dy in (_opposite, np.zeros)]
            if all(others):
                _check_use_of_dy(subject, probe, [run, *filter(None, others)], findings)
    if not probes.is_unrepeatable:
        _check_stride_0(subject, (probes.sweeps or probes.ordinary)[0], findings)
    _check_other_values(subject, findings)
    for probe in probes.broadcasts:
        try:
            _report_seen(subject, probe, subject.run(probe, weights), findings)
        except Failure as failure:
            message = f"Forward broadcasts, but backward fails for {shown(subject, probe)}: {failure.summary}"
            where = source.raising(failure.error) or rule_line(subject)
            findings.add("unreduced-grad", where, message, _FIXES["unreduced-grad"])


def check_overwrites(probes: Probes, findings: Findings) -> None:
    for probe, outcome in probes.outcomes:
        _report_outcome(probes.subject, probe, outcome, findings)


def check_transforms(subject: Subject, findings: Findings) -> None:
    if "unsupported" in findings.ignored:
        return
    given = [position for position, slot in enumerate(subject.slots) if not slot.is_state]
    for name, transform in subject.adapter.transforms().items():
        try:
            with subject.clock.run(subject.size > LARGE), Undo() as undo:
                undo.callback(logging.disable, logging.root.manager.disable)
                logging.disable()
                tensors = subject.tensors(subject.example, undo)
                call = _with_state(subject, tensors, given)
                transform(call, [tensors[i] for i in given], [subject.slots[i].wanted for i in given])
        except Exception as error:
            message = f"It fails {name}: {Failure(error, ProbeRun()).summary}"
            fix = "Nothing, unless you need that. An op written with `gs.op` works there."
            findings.add("unsupported", forward_line(subject), message, fix, about=name)


def _with_state(subject: Subject, tensors: Sequence[Any], given: Sequence[int]) -> Forward:
    """The subject as a function of the slots `given`. The others keep their `tensors`."""
    if len(given) == subject.passed:
        return subject.call
    return lambda chosen: subject.call(
        [chosen[given.index(i)] if i in given else one for i, one in enumerate(tensors)]
    )


def _opposite(size: int) -> np.ndarray:
    return -2.5 * weights(size)


def _audited(subject: Subject, probe: Probe, dy: Dy, findings: Findings) -> ProbeRun | None:
    outcome = subject.outcome(probe, dy)
    _report_outcome(subject, probe, outcome, findings)
    return outcome if isinstance(outcome, ProbeRun) else None


def _report_outcome(subject: Subject, probe: Probe, outcome: ProbeRun | Failure, findings: Findings) -> None:
    _report_seen(subject, probe, outcome if isinstance(outcome, ProbeRun) else outcome.run, findings)
    if isinstance(outcome, Failure) and outcome.in_backward:
        # Outside the domain, backward may raise where forward only gives NaN.
        is_ordinary = not subject.takes_spikes or np.isin(probe.arrays[subject.data or 0], (0, 1)).all()
        if is_ordinary and np.isfinite(outcome.run.values).all():
            report_failure(subject, probe, outcome, findings)


def _check_other_values(subject: Subject, findings: Findings) -> None:
    """Looks for a slip, such as a misspelt name, in a branch that the example does not take."""
    if subject.data is None:
        return
    values = subject.example.arrays[subject.data]
    for other in (np.abs(values), -np.abs(values), 0 * values, 30 * values):
        probe = subject.example.replacing(subject.data, other)
        try:
            subject.run(probe)
        except Failure as failure:
            if isinstance(failure.error, _SLIPS):
                report_failure(subject, probe, failure, findings)


def _check_stride_0(subject: Subject, probe: Probe, findings: Findings) -> None:
    """Tries a dy that is one number expanded, which is what `.sum().backward()` hands a rule."""
    if findings.has("mutates-grad"):
        return
    dense, again = (subject.attempt(probe, np.ones) for _ in range(2))
    expanded = _audited(subject, probe, 1.0, findings)
    if dense is None or again is None or expanded is None or findings.has("mutates-grad"):
        return
    for slot in subject.wanted:
        expected, repeated, got = (run.gradient(probe, slot) for run in (dense, again, expanded))
        tolerance = 0.05 * np.abs(expected) + 0.01 * max(1, np.median(np.abs(np.nan_to_num(expected))))
        differs = np.isfinite(expected) & (expected == repeated) & ~(np.abs(got - expected) <= tolerance)
        if differs.any():
            index = simplest(differs, probe.arrays[slot])
            message = (
                f"{located(subject, probe, slot, index, 'dy = 1')} is {number(expected.flat[index])}, but "
                f"not if dy has stride 0, as it has under `.sum()`."
            )
            findings.add("wrong-grad", rule_line(subject), message, "Use `dy.contiguous()`.", about=slot)


def _check_use_of_dy(subject: Subject, probe: Probe, runs: list[ProbeRun], findings: Findings) -> None:
    fix = "Multiply by the upstream gradient."
    if subject.framework == "mindspore":
        fix += " In `bprop` that is `dout`, the last argument: `out` is the result."
    for slot in subject.wanted:
        first, second, at_zero = (run.gradient(probe, slot) for run in runs)
        ignores = (first == second) & (first == at_zero) & (first != 0) & np.isfinite(first)
        if ignores.any():
            index = simplest(ignores, probe.arrays[slot])
            message = (
                f"{located(subject, probe, slot, index)} is {number(first.flat[index])} whatever dy is. For "
                f"dy = 0 it should be 0."
            )
            findings.add(
                "ignores-grad",
                rule_line(subject, runs[0].seen),
                message,
                fix,
                about=slot,
                at=Spot(probe, slot, index),
            )


def report_failure(
    subject: Subject, probe: Probe, failure: Failure, findings: Findings, how: str = ""
) -> None:
    """Reports an exception. `how` says what is special about this use of the subject."""
    if isinstance(failure.error, Unreadable):
        fix = "Wrap it in a function that converts that tensor to float32."
        findings.add(
            "unsupported", subject.name, f"It was not checked: {failure.summary}.", fix, about="read"
        )
        return
    code = symptom_of(subject, failure) or "crash"
    # Where the framework raises for it, a gradient of the wrong shape is more than a warning.
    code = "crash" if code == "unreduced-grad" else code
    fallback = rule_line(subject, failure.run.seen) if failure.in_backward else forward_line(subject)
    half = "Backward" if failure.in_backward else "Forward"
    message = f"{half} fails for {shown(subject, probe)}{how}: {failure.summary}"
    use = "layout" if probe.scattered else "frozen" if subject.result is None else "unused"
    fix = _FIXES[use if code == "crash" and how else code]
    if isinstance(failure.error, GradsmithError):
        fix = str(failure.error).partition("\n")[2] or fix
    findings.add(code, source.raising(failure.error) or fallback, message, fix)


def _report_seen(subject: Subject, probe: Probe, run: ProbeRun, findings: Findings) -> None:
    for overwrite in run.seen.overwrites:
        _report_overwrite(subject, probe, overwrite, findings)
    for rule, got, expected in run.seen.unreduced:
        message = f"For an input of shape {expected}, the rule returns a gradient of shape {got}."
        fix = _FIXES["unreduced-grad"] + " Some frameworks and modes do that for you, and others do not."
        findings.add("unreduced-grad", source.returning(rule) or rule_line(subject, run.seen), message, fix)
    for forward, attribute in run.seen.cycles:
        message = (
            f"`ctx.{attribute}` holds the result, which holds `ctx`. The cycle keeps the whole graph alive "
            f"after its last use."
        )
        where = source.assigning(forward, attribute) or subject.name
        findings.add("leaks-memory", where, message, "Keep tensors with `ctx.save_for_backward`.")


def _clips_a_weight(subject: Subject, overwrite: Overwrite) -> bool:
    """Whether a write only clips a parameter. Binary nets do so, and a leaf cannot be marked dirty."""
    what, before, after, _ = overwrite
    if before.shape != after.shape or not any(slot.is_weight and slot.name == what for slot in subject.slots):
        return False
    clipped = np.clip(before, np.nanmin(after), np.nanmax(after))
    return bool(np.allclose(after, clipped, equal_nan=True))


def _report_overwrite(subject: Subject, probe: Probe, overwrite: Overwrite, findings: Findings) -> None:
    what, before, after, culprit = overwrite
    code = "mutates-grad" if what == "dy" else "mutates-input"
    if findings.has(code) or _clips_a_weight(subject, overwrite):
        return
    change = f"its shape {before.shape} becomes {after.shape}"
    at = shown(subject, probe)
    if before.shape == after.shape:
        changed = (before != after) & ~(np.isnan(before) & np.isnan(after))
        lines_up = subject.data is not None and probe.arrays[subject.data].shape == before.shape
        index = simplest(changed, probe.arrays[subject.data or 0] if lines_up else before.astype(float))
        at = shown(subject, probe, subject.data if lines_up else None, index)
        change = f"{number(before.flat[index])} becomes {number(after.flat[index])}"
    victim = {"dy": "dy", "saved": "a saved tensor", "result": "the result"}.get(what, f"`{what}`")
    harm = (
        "A residual branch that shares dy loses its gradient, and under `.sum()` all elements are one."
        if what == "dy"
        else "Whatever reads it next, such as another branch or a second backward, gets the new values."
    )
    where = source.overwriting(culprit, what) or forward_line(subject)
    findings.add(code, where, f"It overwrites {victim}: at {at}, {change}. {harm}", _FIXES[code])
