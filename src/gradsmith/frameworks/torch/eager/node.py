"""Routes, described for the native node. `node.cc` reads each of these tuples by position."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.frameworks.torch.eager.route import BoundRoute
from gradsmith.frameworks.torch.fused.buffers import Allocation
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.runtime import running
from gradsmith.runtime.route import NUMBER
from gradsmith.runtime.schedule import Loop, Runner, Schedule


class _Step(NamedTuple):
    """A step, as the node reads it. It calls a kernel by itself, and the `runner` for any other step."""

    runner: Runner  # it also keeps the kernel and its geometry alive
    inputs: Sequence[int]
    kernel: int = 0
    geometry: int = 0
    releases_gil: bool = False
    bytes: Sequence[int] = ()
    outputs: Sequence[Allocation] = ()


class _Schedule(NamedTuple):
    """A schedule, as the node reads it."""

    steps: list[_Step]
    results: list[int]  # -1 for none


class _Route(NamedTuple):
    """A route, as the node reads it. `Route` in `node.cc` describes the fields."""

    forward: _Schedule
    is_tuple: bool
    needs_node: bool
    saved: list[int]
    watched: list[int]
    lost: float
    schedule_backward: Callable[[Sequence[Any]], _Schedule | None]
    gradients: Callable[[Sequence[Any]], list[Tensor | None]]


def described(route: BoundRoute) -> _Route | None:
    """The route for the node, or None unless its forward runs on CPU kernels."""
    planned = route.schedule()
    forward = _described(route, planned, planned.results[: len(route.route.work.outputs)])
    pairs = zip(planned.steps, forward.steps, strict=True)
    if any(isinstance(step, Loop) and not text.kernel for step, text in pairs):
        return None
    values = (*range(len(route.route.work.inputs)), *planned.results)
    saved = [*route.to_save(values), *route.numbers(values)]
    backward = _Backward(route)
    return _Route(
        forward,
        route.is_tuple,
        route.wanted,
        saved,
        route.number_inputs,
        route.lost,
        backward.schedule,
        backward.gradients,
    )


class _Backward:
    """What the node asks of Python in backward. It passes each result's `dy` or None, and all it saved."""

    def __init__(self, route: BoundRoute):
        self._route, work = route, route.route.work
        self._results = len(work.outputs)
        # The node has an edge for each of these.
        self._tensors = [position for position, spec in enumerate(work.inputs) if spec.dtype != NUMBER]
        self._borrowed: list[_Schedule] = []

    def schedule(self, values: Sequence[Any]) -> _Schedule | None:
        """The schedule for values that are laid out like these, or None if they need `gradients`."""
        dys = values[: self._results]
        if all(dy is None for dy in dys):
            return None
        planned = self._route.backward(dys).schedule([value for value in values if value is not None])
        if planned is None:
            return None
        text = _described(self._route, planned, [planned.results[position] for position in self._tensors])
        self._borrowed.append(text)
        return text

    def gradients(self, values: Sequence[Any]) -> list[Tensor | None]:
        route, dys, rest = self._route, values[: self._results], values[self._results :]
        if all(dy is None for dy in dys):
            if route.is_tuple:
                return [None] * len(self._tensors)
            # As torch does for the Python Function.
            dys = [torch.zeros(route.route.work.frame.shape, dtype=DTYPES[route.result], device="cpu")]
        saved = [value for value in rest if type(value) is not float]
        gradients = route.gradients(dys, saved, rest[len(saved) :])[1:]
        return [gradients[position] for position in self._tensors]


def _described(route: BoundRoute, planned: Schedule, results: Sequence[int | None]) -> _Schedule:
    pairs = zip(running.runners(planned, route.steps), planned.steps, strict=True)
    return _Schedule(
        [_step(runner, step.inputs) for runner, step in pairs],
        [-1 if one is None else one for one in results],
    )


def _step(runner: Runner, inputs: Sequence[int]) -> _Step:
    if (launch := getattr(runner, "launch", None)) is None:
        return _Step(runner, inputs)
    sizes = [0] * len(inputs)
    for position, footprint in launch.footprints.items():
        sizes[position] = footprint.items * footprint.item_size
    kernel, geometry = launch.kernel.address, launch.geometry.address
    return _Step(runner, inputs, kernel, geometry, launch.releases_gil, sizes, launch.allocations)
