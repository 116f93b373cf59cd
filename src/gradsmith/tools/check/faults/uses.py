"""Faults that show only in some uses of an op: frozen, in inference, in another layout, or twice."""

from contextlib import suppress

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo
from gradsmith.tools.check import source
from gradsmith.tools.check.faults.blaming import forward_line, rule_line
from gradsmith.tools.check.faults.conduct import report_failure
from gradsmith.tools.check.findings import Findings, Spot, located, number, shown, simplest
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.runs import EPSILON, Between, Failure, Probe, ProbeRun, same, weights
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.model import late

# Up to this many parameters are frozen one by one, and more all together.
_FEW = 4
# Factors and shifts for the data of a second call. The last stays inside a domain such as (0, 1).
_SECOND_DATA = ((-1.3, 0.1), (3.1, 0.6), (0.37, 0.0))
# Another order of operations may move a few elements across a jump.
_BY_ROUNDING = 0.02


def check_frozen(probes: Probes, findings: Findings) -> None:
    subject, example = probes.subject, probes.subject.example
    state = [slot for slot in subject.wanted if subject.slots[slot].is_state]
    groups = [[slot] for slot in subject.wanted if slot not in state or len(state) <= _FEW]
    if not (usual := subject.attempt(example, weights)):
        return
    for group in groups + [state] * (len(state) > _FEW):
        probe = example._replace(frozen=frozenset(group))
        what = f"`{subject.slots[group[0]].name}`" if len(group) == 1 else "each parameter"
        run = _used(subject, probe, f" when {what} needs no gradient", findings)
        if run and run.dy is None and set(group) != set(subject.wanted):
            # A reentrant checkpoint is like this by design.
            if any(usual.gradient(example, slot).any() for slot in set(subject.wanted) - set(group)):
                message = f"Its result needs no gradient when {what} needs none, so nothing else gets one."
                fix = "Nothing, unless that input can be frozen."
                findings.add("unsupported", forward_line(subject), message, fix, about="no graph")
        elif run:
            fix = "Check the positions in `needs_input_grad`, and what is saved in each case."
            _compare_gradients(probes, probe, usual, run, f"when {what} needs none", fix, findings)


def check_inference(probes: Probes, findings: Findings) -> None:
    subject = probes.subject
    inputs = frozenset(slot for slot in subject.wanted if not subject.slots[slot].is_state)
    if not _used(
        subject, subject.example._replace(frozen=inputs, records=False), " without gradients", findings
    ):
        return
    # A model may well have a path of its own for inference. One op has no reason to.
    if probes.is_random or not (subject.opened.rule or subject.adapter.has_two_forwards):
        return
    probe = (probes.sweeps or probes.ordinary)[0]
    usual = subject.attempt(probe, weights)
    plain = subject.attempt(probe._replace(frozen=inputs, records=False))
    fix = "Compute the same value in both cases. In JAX, `fwd` must return what the function itself does."
    if usual and plain:
        _compare_values(subject, probe, plain, usual, "when it is differentiated", fix, findings)


def check_layouts(probes: Probes, findings: Findings) -> None:
    subject = probes.subject
    if not (usual := subject.attempt(subject.example, weights)):
        return
    fix = "Call `contiguous()` before you read memory directly."
    for scattered, what in (("dy", "dy is"), ("inputs", "its inputs are")):
        probe, how = subject.example._replace(scattered=scattered), f"when {what} not contiguous"
        run = _used(subject, probe, f" {how}", findings)
        if (
            run
            and _is_steady(probes, probe, usual, run)
            and not _compare_values(subject, probe, usual, run, how, fix, findings)
        ):
            _compare_gradients(probes, probe, usual, run, how, fix, findings)


def check_second_call(probes: Probes, findings: Findings) -> None:
    """Runs a second forward before the first backward, as when a model uses a layer twice."""
    subject, probe = probes.subject, (probes.sweeps or probes.ordinary)[0]
    if findings.has("mutates-input"):
        return
    alone, again = (subject.attempt(probe._replace(between=Between()), weights) for _ in range(2))
    if not alone or not again or _spoilt(subject, probe, alone, again):
        return
    for factor, shift in _SECOND_DATA:
        # A stack that forward pushes and backward pops is sound as long as backward goes through both calls.
        uses = (probe._replace(between=Between(factor, shift, is_used)) for is_used in (False, True))
        evidence = ""
        for use in uses:
            if not (evidence := _spoilt(subject, probe, alone, subject.outcome(use, weights))):
                break
        # Noise that no seed controls would not give the same again.
        if evidence and all(
            evidence == _spoilt(subject, probe, alone, subject.outcome(use, weights)) for _ in range(2)
        ):
            message = f"A second forward spoils the first one's backward. {evidence}"
            fix = (
                "Keep what backward needs with the call, as in `ctx`, or compute it again from the rule's "
                "arguments. All calls share the class, `self` and globals."
            )
            findings.add("shared-state", rule_line(subject, alone.seen), message, fix)
            return


def check_parameters(subject: Subject, findings: Findings) -> None:
    adapter = subject.adapter
    if adapter.assigns_state:
        return
    inner = {id(child) for layer in subject.layers for child in adapter.children(layer).values()}
    with Undo() as undo:
        tensors = subject.tensors(subject.example, undo)
        roots = [
            late.Census(one, subject.framework, adapter) for one in subject.layers if id(one) not in inner
        ]
        if roots:
            with suppress(Exception):
                subject.call(tensors)
        for name, message in (pair for root in roots for pair in root.newcomers().items()):
            where = source.assigning(subject.opened.forward, name) or subject.name
            findings.add(late.CODE, where, f"`{name}`: {message}", late.FIX, about=name)


def _used(subject: Subject, probe: Probe, how: str, findings: Findings) -> ProbeRun | None:
    """The run of one use, or None after reporting its failure. An open refusal in forward is a note."""
    outcome = subject.outcome(probe, weights if probe.records else None)
    if isinstance(outcome, ProbeRun):
        return outcome
    # The last is for code that takes a gradient in its own forward.
    is_open = (
        probe.scattered or source.is_refusal(outcome.error) or "does not require grad" in outcome.summary
    )
    if outcome.in_backward or not is_open:
        report_failure(subject, probe, outcome, findings, how)
    else:
        where = source.raising(outcome.error) or forward_line(subject)
        fix = "Nothing, unless you need that."
        findings.add("unsupported", where, f"It fails{how}: {outcome.summary}", fix, about=outcome.summary)
    return None


def _is_steady(probes: Probes, probe: Probe, usual: ProbeRun, run: ProbeRun) -> bool:
    """Whether no noise can explain a difference, not even a rare one that no seed controls."""
    pairs = ((probes.subject.example, usual), (probe, run)) * 2
    return not probes.is_random and all(
        (again := probes.subject.attempt(one, weights)) and same(first, again) for one, first in pairs
    )


def _differs(subject: Subject, expected: Array, got: Array) -> Array:
    """The elements that are further apart than rounding puts them, unless there are only a few."""
    coarsest = max(EPSILON[slot.dtype] for slot in subject.slots if slot.is_float)
    finite = np.isfinite(expected) & np.isfinite(got)
    sizes = np.abs(expected[finite])
    # Sums may cancel, and then all that is left is noise.
    tolerance = max(1e-3, 8 * coarsest) * (np.abs(expected) + max(np.median(sizes) if sizes.size else 0, 0.1))
    differs = finite & (np.abs(got - expected) > tolerance)
    return np.asarray(differs & (differs.sum() > _BY_ROUNDING * differs.size))


def _changed_gradient(
    subject: Subject, probe: Probe, usual: ProbeRun, run: ProbeRun
) -> tuple[Spot, str] | None:
    for slot in (slot for slot in subject.wanted if slot not in probe.frozen):
        expected, got = usual.gradient(probe, slot), run.gradient(probe, slot)
        if (differs := _differs(subject, expected, got)).any():
            at = simplest(differs, probe.arrays[slot])
            both = f"{number(expected.flat[at])}, but {number(got.flat[at])}"
            return Spot(probe, slot, at), f"{located(subject, probe, slot, at)} is {both}"
    return None


def _compare_gradients(
    probes: Probes, probe: Probe, usual: ProbeRun, run: ProbeRun, how: str, fix: str, findings: Findings
) -> None:
    subject = probes.subject
    if (found := _changed_gradient(subject, probe, usual, run)) and _is_steady(probes, probe, usual, run):
        findings.add(
            "wrong-grad", rule_line(subject, usual.seen), f"{found[1]} {how}.", fix, about=found[0].slot
        )


def _compare_values(
    subject: Subject, probe: Probe, usual: ProbeRun, run: ProbeRun, how: str, fix: str, findings: Findings
) -> bool:
    if usual.shapes != run.shapes or not (differs := _differs(subject, usual.values, run.values)).any():
        return False
    slot = subject.data if probe.wide else None
    at = simplest(differs, usual.values if slot is None else probe.arrays[slot])
    what = f"element {at} of the value" if slot is None else "the value"
    both = f"{number(usual.values[at])}, but {number(run.values[at])}"
    message = f"At {shown(subject, probe, slot, at)}, {what} is {both} {how}."
    spot = None if slot is None else Spot(probe, slot, at)
    findings.add("value-mismatch", forward_line(subject), message, fix, about=how, at=spot)
    return True


def _spoilt(subject: Subject, probe: Probe, alone: ProbeRun, outcome: ProbeRun | Failure) -> str:
    if isinstance(outcome, Failure):
        return f"Backward then fails: {outcome.summary}" if outcome.in_backward else ""
    found = _changed_gradient(subject, probe, alone, outcome)
    return f"{found[1]} after another call." if found else ""
