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
from itertools import repeat
from typing import Any, NamedTuple

from gradsmith.compiler.differentiate import Stage
from gradsmith.compiler.graph import Graph, Node, Scan, leaf
from gradsmith.kernels import runs
from gradsmith.kernels.layout import ITEM_SIZE, Access, Frame, Kind
from gradsmith.runtime.operands import one_step
from gradsmith.runtime.route import BITS, NUMBER, Pass, Route, Spec

# A step, or a whole schedule, as a function from a sequence of values to a sequence of new ones.
Runner = Callable[[Sequence[Any]], Sequence[Any]]


class Kernels(NamedTuple):
    """What the kernels that will run a schedule can do. The defaults are the CPU's."""

    # Whether one kernel can write all these outputs, some of which are sums.
    can_sum: Callable[[Sequence[Access]], bool] = lambda outputs: True
    # Whether they do reductions. If not, such a graph stays one loop, for the framework's operators.
    reduce: bool = True
    split: Callable[[Graph, Frame], runs.Split] = runs.split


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


def of_pass(work: Pass, kernels: Kernels) -> Schedule:
    """The schedule from a pass's inputs to its outputs. The frame must not be empty."""
    builder = _Builder(work.inputs, kernels)
    return builder.finished(builder.add(work, range(len(work.inputs))))


def of_backward(route: Route, given: Mapping[Node, Spec], kernels: Kernels) -> Schedule:
    """The schedule of a backward. It takes the leaves of `route.given`, ordered and laid out as `given`."""
    builder = _Builder(given.values(), kernels)

    # A value is a tuple of terms here, so `Backward.run` adds two by joining them.
    def add_stage(stage: Stage, inputs: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        totals = [builder.total(terms, route.work.compute) for terms in inputs]
        return [(value,) for value in builder.add(route.stages[stage], totals)]

    known: dict[Node, tuple[int, ...]] = {node: (value,) for value, node in enumerate(given)}
    pairs = zip(route.backward.run(known, add_stage), route.dtypes, strict=True)
    return builder.finished(
        [None if terms is None else builder.total(terms, dtype) for terms, dtype in pairs]
    )


def _reach(work: Pass, spec: Spec) -> tuple[Access | None, Spec]:
    """How the pass's kernel reaches an operand if it can, and the shape in which it surely could."""
    if spec.dtype in (NUMBER, BITS):
        return Access(Kind.NUMBER if spec.dtype == NUMBER else Kind.BITS), spec
    frame, shape = work.frame, spec.shape
    strides = spec.strides or Frame.like(shape, None).dense_strides(shape)
    if isinstance(scan := work.graph, Scan):
        if len(shape) >= -scan.axis and shape[scan.axis] > 1 and strides[scan.axis]:
            is_dense = frame.access(shape, strides, spec.dtype) == Access(Kind.FULL, spec.dtype)
            return Access(Kind.SEQUENCE, spec.dtype) if is_dense else None, _dense(
                frame, frame.shape, spec.dtype
            )
        frame = frame.one_step(scan.axis)
        shape = one_step(shape, scan.axis) if len(shape) >= -scan.axis else shape
    return frame.access(shape, strides, spec.dtype), _dense(frame, frame.shape, spec.dtype)


def _dense(frame: Frame, shape: tuple[int, ...], dtype: str) -> Spec:
    return Spec(shape, dtype, frame.dense_strides(shape))


class _Builder:
    """A schedule under construction."""

    def __init__(self, inputs: Iterable[Spec], kernels: Kernels):
        self._specs, self._kernels = list(inputs), kernels
        self._steps: list[Step] = []

    def finished(self, results: Iterable[int | None]) -> Schedule:
        return Schedule(tuple(self._steps), tuple(self._specs), tuple(results))

    def add(self, work: Pass, values: Iterable[int]) -> list[int]:
        """Adds the steps that run `work` on `values`, and returns its outputs."""
        inputs = [self._readable(work, *pair) for pair in enumerate(values)]
        if not self._kernels.reduce or not runs.runs_in(work.graph) or work.obstacle:
            return self._loop(work, inputs)
        earlier, last = self._kernels.split(work.graph, work.frame)
        for graph, reductions in earlier:
            specs = [Spec(runs.collapsed(node.attr, work.frame), work.compute) for node in reductions]
            specs = specs or [Spec(work.frame.shape, work.compute)] * len(graph.outputs)
            statistics = self._loop(
                replace(work, graph=graph, outputs=specs), inputs, [one.op for one in reductions]
            )
            inputs += [self._readable(work, 0, value) for value in statistics]
        return self._loop(replace(work, graph=last), inputs)

    def total(self, terms: Sequence[int], dtype: str) -> int:
        """The sum of the terms. A single term already has the right dtype."""
        if len(terms) == 1:
            return terms[0]
        specs = [self._specs[term] for term in terms]
        return self.add(Pass.over(_sum_of(len(terms)), specs[0].dtype, specs, dtype), terms)[0]

    def _loop(
        self, work: Pass, inputs: Sequence[tuple[int, Access]], statistics: Sequence[str] = ()
    ) -> list[int]:
        written: list[Spec] = []
        writes: list[Access] = []
        for (shape, dtype, _), statistic in zip(work.outputs, statistics or repeat(""), strict=False):
            spec = _dense(work.frame, shape, dtype)
            access, whole = _reach(work, spec)
            if access is None or not (statistic or self._kernels.can_sum([*writes, access])):
                spec = whole._replace(dtype=work.compute)
                access, _ = _reach(work, spec)
            assert access is not None
            written.append(spec)
            writes.append(access._replace(statistic=statistic))
        outputs = [self._new(spec) for spec in written]
        values, reads = zip(*inputs, strict=True)
        fitted = replace(work, inputs=[self._specs[value] for value in values], outputs=written)
        self._steps.append(Loop(values, tuple(outputs), fitted, reads, tuple(writes)))
        for index, (source, target) in enumerate(zip(written, work.outputs, strict=True)):
            if source[:2] != target[:2]:
                large, outputs[index] = outputs[index], self._new(target)
                self._steps.append(Reduce((large,), (outputs[index],), source, target))
        return outputs

    def _readable(self, work: Pass, position: int, value: int) -> tuple[int, Access]:
        source, graph = self._specs[value], work.graph
        if isinstance(graph, Scan) and source.dtype != NUMBER and not graph.reads(graph.inputs[position]):
            return value, Access(Kind.UNREAD)
        if access := _reach(work, source)[0]:
            return value, access
        # A dense copy may be enough. If not, broadcast it too.
        target = _dense(work.frame, source.shape, source.dtype if source.dtype in ITEM_SIZE else work.compute)
        access, whole = _reach(work, target)
        if access is None:
            target, (access, _) = whole, _reach(work, whole)
        assert access is not None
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
