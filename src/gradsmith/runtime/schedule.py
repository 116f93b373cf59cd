"""Schedules: passes fitted to kernels, as plain data.

A kernel makes one flat loop, and cannot reach every layout (`kernels/layout.py`). So a schedule first expands
each input that is out of reach, and afterwards reduces each such output. It is a list of steps over numbered
values: the schedule's inputs come first, and each step's outputs take the next numbers.

torch and MindSpore run a schedule with `running.bind`. MindSpore's graph mode prints it as source, and MXNet
hands it to its C++ extension.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradsmith.compiler.differentiate import Stage
from gradsmith.compiler.graph import Graph, Node, leaf
from gradsmith.kernels.layout import ITEM_SIZE, Access, Frame, Kind
from gradsmith.runtime.route import BITS, NUMBER, Pass, Route, Spec

# A step, or a whole schedule, as a function from a sequence of values to a sequence of new ones.
Runner = Callable[[Sequence[Any]], Sequence[Any]]
# Whether one kernel can write all these outputs, some of which are sums.
CanSum = Callable[[Sequence[Access]], bool]


class Loop(NamedTuple):
    """The step that runs one kernel. `reads` and `writes` say how it reaches each input and output."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    work: Pass
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]


class Expand(NamedTuple):
    """The step that copies a tensor into a dense one, which may be larger and of another dtype."""

    inputs: tuple[int]
    outputs: tuple[int]
    source: Spec
    target: Spec
    label: str  # the tensor's name, for an error


class Reduce(NamedTuple):
    """The step that sums a dense tensor into a contiguous one, and rounds it once."""

    inputs: tuple[int]
    outputs: tuple[int]
    source: Spec
    target: Spec


Step = Loop | Expand | Reduce


class Schedule(NamedTuple):
    """Steps to run in order, the layout of every value, and which values are the results."""

    steps: tuple[Step, ...]
    specs: tuple[Spec, ...]
    results: tuple[int | None, ...]


def of_pass(work: Pass, can_sum: CanSum | None = None) -> Schedule:
    """From the pass's inputs to its outputs. The frame must not be empty."""
    builder = _Builder(work.inputs, can_sum)
    return builder.finished(builder.add(work, range(len(work.inputs))))


def of_backward(route: Route, given: Mapping[Node, Spec], can_sum: CanSum | None = None) -> Schedule:
    """From the leaves of `route.given`, in the order and layouts of `given`, to each input's gradient."""
    builder = _Builder(given.values(), can_sum)

    # A value is a tuple of terms here, so `Backward.run` adds two by joining them.
    def add_stage(stage: Stage, inputs: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        totals = [builder.total(terms, route.work.compute) for terms in inputs]
        return [(value,) for value in builder.add(route.stages[stage], totals)]

    known: dict[Node, tuple[int, ...]] = {node: (value,) for value, node in enumerate(given)}
    gradients = route.plan.backward.run(known, add_stage)
    pairs = zip(gradients, route.dtypes, strict=True)
    return builder.finished(
        [None if terms is None else builder.total(terms, dtype) for terms, dtype in pairs]
    )


def _access(frame: Frame, spec: Spec) -> Access | None:
    if spec.dtype in (NUMBER, BITS):
        return Access(Kind.NUMBER if spec.dtype == NUMBER else Kind.BITS)
    strides = spec.strides or Frame.like(spec.shape, None).dense_strides(spec.shape)
    return frame.access(spec.shape, strides, spec.dtype)


def _dense(frame: Frame, shape: tuple[int, ...], dtype: str) -> Spec:
    return Spec(shape, dtype, frame.dense_strides(shape))


class _Builder:
    def __init__(self, inputs: Iterable[Spec], can_sum: CanSum | None):
        self._specs, self._can_sum = list(inputs), can_sum
        self._steps: list[Step] = []

    def finished(self, results: Iterable[int | None]) -> Schedule:
        return Schedule(tuple(self._steps), tuple(self._specs), tuple(results))

    def add(self, work: Pass, values: Iterable[int]) -> list[int]:
        """Adds the steps that run `work` on `values`, and returns its outputs."""
        frame, whole = work.frame, _dense(work.frame, work.frame.shape, work.compute)
        inputs, reads = zip(*(self._readable(work, *pair) for pair in enumerate(values)), strict=True)
        written: list[Spec] = []
        writes: list[Access] = []
        for shape, dtype, _ in work.outputs:
            spec = _dense(frame, shape, dtype)
            access = _access(frame, spec)
            if access is None or (self._can_sum and not self._can_sum([*writes, access])):
                spec, access = whole, Access(Kind.FULL, work.compute)
            written.append(spec)
            writes.append(access)
        outputs = [self._new(spec) for spec in written]
        fitted = replace(work, inputs=[self._specs[value] for value in inputs], outputs=written)
        self._steps.append(Loop(inputs, tuple(outputs), fitted, reads, tuple(writes)))
        for index, (source, target) in enumerate(zip(written, work.outputs, strict=True)):
            if source[:2] != target[:2]:
                large, outputs[index] = outputs[index], self._new(target)
                self._steps.append(Reduce((large,), (outputs[index],), source, target))
        return outputs

    def total(self, terms: Sequence[int], dtype: str) -> int:
        """The sum of the terms. A single term already has the right dtype."""
        if len(terms) == 1:
            return terms[0]
        specs = [self._specs[term] for term in terms]
        return self.add(Pass.over(_sum_of(len(terms)), specs[0].dtype, specs, dtype), terms)[0]

    def _readable(self, work: Pass, position: int, value: int) -> tuple[int, Access]:
        frame, source = work.frame, self._specs[value]
        if access := _access(frame, source):
            return value, access
        # A dense copy may be enough. If not, broadcast it too.
        dtype = source.dtype if source.dtype in ITEM_SIZE else work.compute
        target = _dense(frame, source.shape, dtype)
        if (access := _access(frame, target)) is None:
            target, access = _dense(frame, frame.shape, dtype), Access(Kind.FULL, dtype)
        copy = self._new(target)
        self._steps.append(Expand((value,), (copy,), source, target, work.label(position)))
        return copy, access

    def _new(self, spec: Spec) -> int:
        self._specs.append(spec)
        return len(self._specs) - 1


@functools.cache
def _sum_of(count: int) -> Graph:
    terms = tuple(leaf("term") for _ in range(count))
    return Graph("total", terms, (functools.reduce(operator.add, terms),))
