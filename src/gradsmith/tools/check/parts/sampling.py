"""A small sample of the arguments that an op has really been called with."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradsmith.tools.check.opening import Bench
from gradsmith.tools.check.rule_calls import Part
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.model import nested

# Arguments with no more elements than this stay whole.
_SMALL = 256
# The shortest that an axis is cut to.
_SHORTEST = 3


def whole(part: Part, framework: str, bench: Bench) -> Subject:
    """A part as a subject, with its real arguments. `framework` is that of the code that has called it."""
    framework = "numpy" if part.is_nested else framework
    subject = bench.open_as_called(framework, part.call.op, part.call.args, part.call.kwargs)
    if not any(id(slot.like) in part.wanted for slot in subject.slots):
        return subject
    slots = [
        slot
        if slot.is_state
        else slot._replace(
            wanted=slot.is_float and id(slot.like) in part.wanted, is_weight=id(slot.like) in part.weights
        )
        for slot in subject.slots
    ]
    return replace(subject, slots=tuple(slots))


def smaller(subject: Subject) -> Subject:
    """The subject on a corner of its tensors, or as it is if it takes no smaller ones."""
    given = [slot for slot in subject.slots if not slot.is_state]
    # Indices could point outside the corner, which on a GPU ends the process.
    has_indices = any("int" in slot.dtype and slot.example.size > 1 for slot in given)
    if has_indices or sum(slot.example.size for slot in given) <= _SMALL:
        return subject
    for lengths in _cuts(subject):
        slots = [
            slot
            if slot.is_state
            else slot._replace(
                example=slot.example[(*(slice(lengths.get(n)) for n in slot.example.shape), ...)]
            )
            for slot in subject.slots
        ]
        sample = replace(subject, slots=tuple(slots))
        run = sample.attempt(sample.example, weights)
        if run and not run.seen.unreduced and np.isfinite(run.values).all():
            return sample
    return subject


def _cuts(subject: Subject) -> Iterator[dict[int, int]]:
    """The cuts to try, as a new length for each old one. Unequal axes stay so, so that a mix-up shows."""
    shapes = [slot.example.shape for slot in subject.slots if not slot.is_state]
    # A length that the op is told of, or that its state has, must stay.
    told = [subject.args, subject.kwargs, *(list(vars(layer).values()) for layer in subject.layers)]
    kept = {*nested.leaves(told, int).values()}
    kept.update(n for slot in subject.slots if slot.is_state for n in slot.example.shape)
    largest = max(shapes, key=np.prod)
    every = sorted({n for shape in shapes for n in shape} - kept)
    for cut in (every, [n for n in every if n not in largest[-1:]], [n for n in every if n in largest[:1]]):
        long = [n for n in cut if n > _SHORTEST]
        if long:
            yield {n: min(n, _SHORTEST + 1 + place) for place, n in enumerate(long)}
