"""The interpreter that runs a schedule from Python.

At small sizes this Python is the whole cost of an op, so all that can be is worked out beforehand.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from gradsmith.runtime.backend import Fused
from gradsmith.runtime.schedule import Expand, Loop, Runner, Schedule, Step


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """A function that takes the items at `positions` from a sequence, without running any Python."""
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return itemgetter(slice(start, start + len(positions)))
    return itemgetter(*positions)


def bind(schedule: Schedule, fused: Fused) -> Runner:
    """A function from the schedule's inputs to a sequence of its results."""
    steps = [(_bound(step, fused), picker(step.inputs)) for step in schedule.steps]
    # None is put after the last value.
    place = picker([len(schedule.specs) if result is None else result for result in schedule.results])

    def run(inputs: Sequence[Any]) -> Any:
        values = [*inputs]
        for step, pick in steps:
            values += step(pick(values))
        return place((*values, None))

    if len(steps) != 1:
        return run
    ((step, pick),), (only,) = steps, schedule.steps
    if only.inputs == tuple(range(only.outputs[0])) and only.outputs == schedule.results:
        return step
    return lambda inputs: place((*inputs, *step(pick(inputs)), None))


def _bound(step: Step, fused: Fused) -> Runner:
    if isinstance(step, Loop):
        return fused.loop(step)
    return fused.expand(step) if isinstance(step, Expand) else fused.reduce(step)
