"""The comparison of a lifted op, run by the reference evaluator, with its original."""

import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.lifting import Inexpressible
from gradsmith.runtime.op import Op
from gradsmith.tools.check.faults import comparing
from gradsmith.tools.check.opening import Bench, Reference
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.runs import Probe, weights
from gradsmith.tools.check.subject import SlotRef, Subject
from gradsmith.tools.lift import parameters, resizing
from gradsmith.tools.lift.exploring import Traced
from gradsmith.tools.lift.parameters import OpParameter


class Differs(Inexpressible):
    """The error for a trace that turns out not to equal its original, with no known cause."""


class _Untied(Probes):
    """Probes in which no two elements of the data are equally large."""

    def all(self) -> Iterator[Probe]:
        data = self.subject.data or 0
        for probe in super().all():
            values = probe.arrays[data]
            order = np.random.default_rng(0).permutation(values.size).reshape(values.shape) + 1
            yield probe.replacing(data, values + order / values.size * 0.01 * (np.abs(values).max() or 1))


class Verifier(NamedTuple):
    """A lifted op, with all that is needed to compare it with its original."""

    listed: list[OpParameter]
    traced: Traced
    op: Op[...]
    bench: Bench

    def verify(self, subject: Subject) -> None:
        """Compares with the examples' scalars, with others, and with those that have gradients as tensors."""
        self.compare(subject)
        for other, listed in self._variants(subject):
            if other.attempt(other.example, weights):
                self._replace(listed=listed).compare(other)

    def compare(self, subject: Subject) -> None:
        try:
            self._compare_each(subject)
        except Differs:
            # In float32, a difference of close numbers is mostly rounding, on both sides.
            slots = tuple(one._replace(dtype="float64") if one.is_float else one for one in subject.slots)
            precise = replace(subject, slots=slots)
            if not precise.attempt(precise.example, weights):
                raise
            self._compare_each(precise)

    def holds_for(self, other: Subject) -> bool:
        """Whether the op equals the subject on another example. Agreement on that one alone is enough."""
        got, expected = (one.attempt(one.example, weights) for one in (self._reference(other), other))
        if got and expected and got.shapes == expected.shapes:
            pairs: list[tuple[Any, Any]] = [(got.values, expected.values)]
            pairs += [(got.gradients.get(i, 0), expected.gradients.get(i, 0)) for i in other.wanted]
            if all(np.allclose(np.ravel(a), np.ravel(b), 1e-4, 1e-6, equal_nan=True) for a, b in pairs):
                return True
        try:
            self.compare(other)
        except Inexpressible:
            return False
        return True

    def _variants(self, subject: Subject) -> Iterator[tuple[Subject, list[OpParameter]]]:
        listed, traced = self.listed, self.traced
        if any(one.is_number for one in listed):
            # A scalar that has been a Python number may have decided a branch unseen.
            for factor, step in ((1.375, 1), (0.3125, -1), (-1.25, 3))[: 3 if traced.notes.doubts else 1]:
                moved = [
                    one._replace(value=_moved(one.value, factor, step)) if one.is_number else one
                    for one in listed
                ]
                yield parameters.with_values(subject, moved), moved
        differentiated = set(traced.gradients).union(*(stage.gradients for stage in traced.stages))
        if any(one.is_number and traced.leaves[one.name] in differentiated for one in listed):
            yield parameters.as_tensors(subject, listed, subject.slots[subject.wanted[0]].dtype, True)

    def _compare_each(self, subject: Subject) -> None:
        """Compares all the results together, and then one by one, since only that finds their edges."""
        reference = self._reference(subject)
        self._compare(subject, reference)
        for index in range(count if (count := len(self.traced.values)) > 1 else 0):
            self._compare(replace(subject, result=index), replace(reference, result=index))

    def _compare(self, subject: Subject, reference: Subject) -> None:
        doubts = self.traced.notes.unseen + self.traced.notes.doubts
        if not reference.attempt(reference.example, weights):
            raise next(iter(doubts), Inexpressible("does not broadcast its inputs as NumPy does"))
        probes = (_Untied if self.traced.notes.ties else Probes)(subject)
        beside = Reference(reference, tuple(range(len(subject.slots))))
        for mismatch in comparing.mismatches(probes, beside, both_ways=True):
            if doubts:
                raise doubts[0]
            slot = mismatch.quantity
            what = "value" if slot is None else f"gradient of `{subject.slots[slot].name}`"
            shown = mismatch.evidence.replace("should be", "the trace gives").removesuffix(".")
            raise Differs(
                f"has a {what} that its trace does not give. {shown}",
                "Look for a branch on a shape or a type, an element that is never assigned, or a hook.",
            )

    def _reference(self, subject: Subject) -> Subject:
        """The op on the subject's own slots, with state in the shape that the module gives it."""
        adapter, slots = self.bench.adapter("numpy"), [slot._replace(like=None) for slot in subject.slots]
        for one in self.listed:
            if isinstance(one.value, SlotRef):
                example = slots[one.value.slot].example
                shape = resizing.lined_up(example.shape, self.traced.shapes.get(one.name))
                slots[one.value.slot] = slots[one.value.slot]._replace(example=example.reshape(shape))
        return replace(
            subject,
            framework="numpy",
            adapter=adapter,
            opened=adapter.open(self.op),
            args=tuple(one.value for one in self.listed if not one.is_option),
            kwargs={one.name: one.value for one in self.listed if one.is_option},
            slots=tuple(slots),
            layers=(),
        )


def _moved(value: Any, factor: float, step: int) -> Any:
    if isinstance(value, numbers.Integral):
        return not value if isinstance(value, bool) else value + step
    return value * factor if value else 0.125 * step
