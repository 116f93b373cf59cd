"""The comparison of a lifted op, run by the reference evaluator, with its original."""

import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gradsmith.adapters.lifting import Inexpressible
from gradsmith.runtime.op import Op
from gradsmith.tools.check.faults import comparing
from gradsmith.tools.check.opening import Bench, Reference
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import SlotRef, Subject
from gradsmith.tools.lift import parameters
from gradsmith.tools.lift.parameters import OpParameter
from gradsmith.tools.lift.tracing import Traced


def verify(probes: Probes, listed: list[OpParameter], traced: Traced, lifted: Op[...], bench: Bench) -> None:
    """With the examples' scalars, with others, and with them as tensors if they have gradients."""
    _compare(probes, listed, traced, lifted, bench)
    for subject, given in _variants(probes.subject, listed, traced):
        if subject.attempt(subject.example, weights):
            _compare(Probes(subject), given, traced, lifted, bench)


def _variants(
    subject: Subject, listed: list[OpParameter], traced: Traced
) -> Iterator[tuple[Subject, list[OpParameter]]]:
    if any(one.is_number for one in listed):
        # A scalar that has been a Python number may have decided a branch unseen.
        for factor, step in ((1.375, 1), (0.3125, -1), (-1.25, 3))[: 3 if traced.doubts else 1]:
            moved = [
                one._replace(value=_moved(one.value, factor, step)) if one.is_number else one
                for one in listed
            ]
            yield parameters.with_values(subject, moved), moved
    if any(one.is_number and one.name in traced.gradients for one in listed):
        yield parameters.as_tensors(subject, listed, subject.slots[subject.wanted[0]].dtype, True)


def _moved(value: Any, factor: float, step: int) -> Any:
    if isinstance(value, numbers.Integral):
        return not value if isinstance(value, bool) else value + step
    return value * factor if value else 0.125 * step


def _compare(
    probes: Probes, listed: list[OpParameter], traced: Traced, lifted: Op[...], bench: Bench
) -> None:
    subject = probes.subject
    reference = _as_reference(subject, listed, traced, lifted, bench)
    if not reference.subject.attempt(reference.subject.example, weights):
        raise next(iter(traced.doubts), Inexpressible("does not broadcast its inputs as NumPy does"))
    for quantity, _, evidence, _ in comparing.mismatches(probes, reference, both_ways=True):
        what = "value" if quantity is None else f"gradient of `{subject.slots[quantity].name}`"
        if traced.doubts:
            raise traced.doubts[0]
        shown = evidence.replace("should be", "the trace gives").removesuffix(".")
        raise Inexpressible(
            f"has a {what} that its trace does not give. {shown}",
            "Look for a use of a tensor's size, an element that is never assigned, or NumPy inside it.",
        )
    if probes.wide is None and subject.data is not None and traced.doubts:
        raise traced.doubts[0]


def _as_reference(
    subject: Subject, listed: list[OpParameter], traced: Traced, lifted: Op[...], bench: Bench
) -> Reference:
    """The op on the subject's own slots, with state in the shape that the module gives it."""
    adapter = bench.adapter("numpy")
    slots = list(subject.slots)
    for one in listed:
        if isinstance(one.value, SlotRef):
            slot = slots[one.value.slot]
            example = slot.example.reshape(traced.shapes.get(one.name, slot.example.shape))
            slots[one.value.slot] = slot._replace(example=example, like=None)
    other = replace(
        subject,
        framework="numpy",
        adapter=adapter,
        opened=adapter.open(lifted),
        args=tuple(one.value for one in listed if not one.is_option),
        kwargs={one.name: one.value for one in listed if one.is_option},
        slots=tuple(slots),
        layers=(),
    )
    return Reference(other, tuple(range(len(slots))))
