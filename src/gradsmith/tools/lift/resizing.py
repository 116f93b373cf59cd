"""A subject on examples of other sizes. They show whether its formulas hold beyond the example's shape."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gradsmith.adapters.axes import Shape, long_sizes
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import Subject, TensorSlot


def lined_up(stored: Shape, used: Shape | None) -> Shape:
    """The shape in which a tensor is used, given the one in which it was used at another size."""
    sizes = iter(long_sizes(stored))
    return stored if used is None else tuple(size if size == 1 else next(sizes) for size in used)


def doubled(subject: Subject, used: Mapping[int, Shape]) -> Subject:
    """The subject, twice as long on each axis that allows it. `used` has the shapes it gives its state."""
    if (data := subject.data) is None:
        return subject
    for axis in range(-subject.slots[data].example.ndim, 0):
        shape, slots = subject.slots[data].example.shape, []
        for position, slot in enumerate(subject.slots):
            own = lined_up(slot.example.shape, used.get(position))
            if own == shape or (len(own) >= -axis and own[axis] == shape[axis] > 1):
                longer = _with_second_half(slot, own, axis)
                stored = lined_up(longer.shape, slot.example.shape) if position in used else longer.shape
                slot = slot._replace(example=longer.reshape(stored))
            slots.append(slot)
        subject = _if_it_runs(subject, slots) or subject
    return subject


def with_more_axes(subject: Subject) -> Iterator[Subject]:
    """The subject at each higher rank that it takes: one more axis, and further ones up to five in all."""
    if subject.data is None:
        return
    slots = list(subject.slots)
    for _ in range(max(1, 5 - slots[subject.data].example.ndim)):
        shape = slots[subject.data].example.shape
        slots = [
            slot._replace(example=_with_second_half(slot, (1, *shape), 0))
            if slot.example.shape == shape and not slot.is_state
            else slot
            for slot in slots
        ]
        if deeper := _if_it_runs(subject, slots):
            yield deeper


def _with_second_half(slot: TensorSlot, shape: Shape, axis: int) -> np.ndarray:
    first = slot.example.reshape(shape)
    # Other values, of which every float dtype holds about as many digits.
    second = (first * 0.8125).astype(slot.dtype).astype(first.dtype) if slot.is_float else first
    return np.concatenate([first, np.flip(second)], axis)


def _if_it_runs(subject: Subject, slots: list[TensorSlot]) -> Subject | None:
    other = replace(subject, slots=tuple(slots))
    return other if other.attempt(other.example, weights) else None
