"""The interpreter that runs a schedule from Python.

At small sizes this Python is the whole cost of an op, so all that can be is worked out beforehand.
"""

from collections.abc import Sequence
from typing import Any

from gradsmith.compiler.memo import picker
from gradsmith.runtime.backend import Fused
from gradsmith.runtime.schedule import Expand, Loop, Runner, Schedule, Step


def bind(schedule: Schedule, fused: Fused) -> Runner:
    """A function from the schedule's inputs to a sequence of its results."""
    return joined(schedule, runners(schedule, fused))


def runners(schedule: Schedule, fused: Fused) -> list[Runner]:
    """A function for each step."""
    return [_bound(step, fused) for step in schedule.steps]


def joined(schedule: Schedule, runners: Sequence[Runner]) -> Runner:
    """The steps' functions as one."""
    steps = [(run, picker(step.inputs)) for run, step in zip(runners, schedule.steps, strict=True)]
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
