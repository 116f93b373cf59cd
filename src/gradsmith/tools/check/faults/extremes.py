"""Faults that show at large, tiny and tied values, in other dtypes, and with NaN."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.tools.check import lines, source
from gradsmith.tools.check.faults import comparing
from gradsmith.tools.check.faults.blaming import forward_line, rule_line
from gradsmith.tools.check.findings import Findings, Spot, located, number, shown, simplest
from gradsmith.tools.check.opening import Reference
from gradsmith.tools.check.probes import HALF_RANGE, Probes
from gradsmith.tools.check.runs import Failure, Probe, ProbeRun, weights
from gradsmith.tools.check.subject import Subject

# A steeper slope may overflow on its way, in sound code.
_STEEPEST = {"float16": 250.0, "bfloat16": 1e15, "float32": 1e15, "float64": 1e100}
# How many elements are examined where each takes calls of its own.
_EXAMINED = 3
# Beyond this, an input is so large that the value may overflow on its way.
_LARGEST_USUAL = 100


def check_finite(probes: Probes, findings: Findings) -> None:
    for probe, run in _in_every_dtype(probes) if probes.precise else ():
        for slot, gradient in run.gradients.items():
            if not np.isfinite(gradient).all() and not findings.has("nonfinite-grad", slot):
                _examine(probes, probe, run, slot, findings)


def _in_every_dtype(probes: Probes) -> Iterator[tuple[Probe, ProbeRun]]:
    subject, data = probes.subject, probes.subject.data
    given = subject.slots[subject.wanted[0] if data is None else data].dtype
    if given != "float16":
        yield from probes.runs
    for dtype in (dtype for dtype in subject.adapter.dtypes if dtype != given or dtype == "float16"):
        for probe, _ in probes.runs:
            if dtype == "float16" and data is not None:
                values = probe.arrays[data]
                probe = probe.replacing(data, np.sign(values) * np.clip(np.abs(values), *HALF_RANGE))
            probe = probe._replace(dtype=dtype)
            if (probe.wide or probes.wide is None) and (run := subject.attempt(probe, weights)):
                yield probe, run


def _examine(probes: Probes, probe: Probe, run: ProbeRun, slot: int, findings: Findings) -> None:
    subject, gradient = probes.subject, run.gradients[slot].ravel()
    suspects = ~np.isfinite(gradient)
    if slot in probe.wide:
        suspects &= np.isfinite(run.values)
    elif not np.isfinite(run.values).all():
        return
    if subject.result is not None:
        suspects &= _all_results_are_finite(subject, probe, suspects.size)
    (elements,) = np.nonzero(suspects)
    elements = elements if slot in probe.wide else elements[:_EXAMINED]
    # The same numbers, in a dtype that can tell a slope.
    precise = Probe(
        tuple(subject.exact(probe, i) for i in range(len(subject.slots))), probes.precise, probe.wide
    )
    if not elements.size or not subject.attempt(precise):
        return
    along = lines.Lines(subject, precise, slot, elements)
    limit, exact = _STEEPEST[subject.dtype(probe, slot)], np.abs(along.gradient(along.start))
    # A surrogate may be steep where the value is flat, and then has the same right to overflow.
    is_fault = lines.has_finite_slope(along, limit) & ~(np.isfinite(exact) & (exact > limit))
    if not is_fault.any():
        return
    at = simplest(is_fault, along.start)
    index = int(elements[at])
    value = f"the value is {number(run.values[index])}" if slot in probe.wide else "the value is finite"
    got = number(gradient[index])
    message = f"{located(subject, probe, slot, index)} is {got}, though {value} and its slope is finite."
    fix = (
        "Look for inf / inf, 0 / 0 or 0 * inf. Use a form that cannot overflow, such as `sigmoid`, and give "
        "the branch that `where` drops a safe input."
    )
    findings.add(
        "nonfinite-grad", rule_line(subject, run.seen), message, fix, about=slot, at=Spot(probe, slot, index)
    )


def _all_results_are_finite(subject: Subject, probe: Probe, size: int) -> Array | bool:
    """Where that holds for the unused results too. Their dy of zero times infinity is NaN in any rule."""
    run = replace(subject, result=None).run(probe)
    is_finite = np.isfinite(run.values)
    is_elementwise = all(math.prod(shape) == size for shape in run.shapes)
    return np.asarray(is_finite.reshape(-1, size).all(0)) if is_elementwise else bool(is_finite.all())


def check_values(probes: Probes, findings: Findings) -> None:
    """Looks for a value that is not finite at a point of the domain, though it is finite all around."""
    subject, data = probes.subject, probes.subject.data
    if data is None or probes.precise is None or subject.slots[data].dtype == "float16":
        return
    usual = (*probes.sweeps, *probes.ties, *probes.ordinary)
    for probe, run in probes.runs:
        is_bad = ~np.isfinite(run.values)
        if not is_bad.any() or not any(probe is one for one in usual):
            continue
        given = subject.exact(probe, data)
        is_usual = np.abs(given.ravel()) <= _LARGEST_USUAL
        is_bad &= is_usual if probe.wide else is_usual.all()
        if is_bad.any() and (is_bad := is_bad & _is_inside(probes, probe.replacing(data, given), run)).any():
            slot = data if probe.wide else None
            at = simplest(is_bad, given) if probe.wide else int(np.argmax(is_bad))
            message = (
                f"At {shown(subject, probe, slot, at)}, the value is {number(run.values[at])}, though it is "
                f"finite for inputs close by, or with more precision."
            )
            fix = "Look for 0 / 0, as with a scale of zero, or an overflow. Clamp a divisor from below."
            spot = Spot(probe, data, at if probe.wide else 0)
            findings.add("nonfinite-value", forward_line(subject), message, fix, at=spot)
            return


def _is_inside(probes: Probes, probe: Probe, run: ProbeRun) -> Array:
    """The values that have an ordinary size with more precision, or are NaN with no pole or edge near."""
    subject, data = probes.subject, probes.subject.data or 0
    given = probe.arrays[data]
    direction = np.random.default_rng(6).normal(size=given.shape)
    direction += np.sign(direction) / 2

    def sizes(step: float) -> Array:
        moved = subject.attempt(
            probe.replacing(data, given + step * direction)._replace(dtype=probes.precise)
        )
        return (
            np.abs(moved.values) if moved and moved.shapes == run.shapes else np.full(run.values.size, np.nan)
        )

    close, distant = (np.maximum(sizes(step), sizes(-step)) for step in (1e-5, 1e-3))
    is_bounded = np.isfinite(distant) & (close <= 1.2 * distant + 0.01)
    return np.asarray(is_bounded & (np.isnan(run.values) | (sizes(0) < _STEEPEST["float32"])))


def check_dtypes(probes: Probes, widens: bool, findings: Findings) -> None:
    """Runs each dtype. `widens` says that the subject calls an op with `widen=True`."""
    subject = probes.subject
    changed, failed = {}, {}
    for dtype in subject.adapter.dtypes:
        try:
            run = subject.run((probes.wide or subject.example)._replace(dtype=dtype), weights)
        except Failure as failure:
            failed[dtype] = failure
        else:
            # Further results, such as a statistic, may well be wider.
            if run.dtypes[0] in FLOAT_DTYPES and run.dtypes[0] != dtype:
                changed[dtype] = run.dtypes[0]
    if changed and not widens:
        message = "The result does not keep the inputs' dtype: "
        message += ", ".join(f"{given} gives {got}" for given, got in changed.items()) + "."
        fix = "Cast to the input's dtype, as in `.to(x.dtype)`, and not to a fixed one."
        findings.add("dtype-changed", forward_line(subject), message, fix)
    if failed:
        first = next(iter(failed.values()))
        message = f"It fails in {', '.join(failed)}: {first.summary}"
        fix = "Nothing, unless you need that. Otherwise make constants and masks in the input's dtype."
        findings.add(
            "unsupported", source.raising(first.error) or forward_line(subject), message, fix, about="dtype"
        )


def check_nan(probes: Probes, reference: Reference | None, findings: Findings) -> None:
    """Tries a NaN input. Its notes quote no value, since some ops leave that result uninitialised."""
    subject, probe = probes.subject, probes.wide or probes.subject.example
    if subject.data is None or not probe.arrays[subject.data].size:
        return
    values: Array = probe.arrays[subject.data].copy()
    values.flat[0] = np.nan
    probe, name = probe.replacing(subject.data, values), subject.slots[subject.data].name
    fix = "Nothing, unless NaN can reach it."
    try:
        run = subject.run(probe, weights)
    except Failure as failure:
        where = source.raising(failure.error) or forward_line(subject)
        message = f"It raises {type(failure.error).__name__} if `{name}` has a NaN."
        findings.add("unsupported", where, message, fix, about="nan")
        return
    other = None if reference is None else comparing.run_beside(reference, probe, weights)
    if other and other.shapes == run.shapes and (np.isnan(other.values) != np.isnan(run.values)).any():
        message = f"If `{name}` has a NaN, only one of it and `against` gives NaN."
        findings.add("unsupported", forward_line(subject), message, fix, about="nan")
