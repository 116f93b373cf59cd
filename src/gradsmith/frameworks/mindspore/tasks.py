"""One elementwise pass over operands of known shapes and dtypes, and the passes that differentiate it.

PyNative and graph mode run the same tasks. A backward stage is a task too, so derivatives of every order come
from our rules, and never from MindSpore's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradsmith.compiler.differentiate import Stage, Usage
from gradsmith.compiler.graph import Graph, Node
from gradsmith.compiler.plan import plan, plan_without_bits
from gradsmith.kernels.layout import Access, Frame, Kind
from gradsmith.runtime.operands import Shape

# The size of an axis that a compiled graph learns only when it runs.
DYNAMIC = -1
# Two more "dtypes": a Python float, and conditions packed eight to a byte.
NUMBER, BITS = "number", "bits"


class Spec(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def stored(self) -> Spec:
        """That of the tensor which holds it."""
        return Spec((-(-math.prod(self.shape) // 8),), "uint8") if self.dtype == BITS else self


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """As in NumPy, but sizes may be dynamic."""
    known = np.broadcast_shapes(*(tuple(1 if size == DYNAMIC else size for size in own) for own in shapes))
    dynamic = {axis for own in shapes for axis, size in enumerate(own, -len(own)) if size == DYNAMIC}
    return tuple(
        DYNAMIC if size == 1 and axis in dynamic else size for axis, size in enumerate(known, -len(known))
    )


def access(spec: Spec, shape: Shape) -> Access | None:
    """How a kernel over `shape` reaches a contiguous operand, if it can."""
    if spec.dtype in (NUMBER, BITS):
        return Access(Kind.NUMBER if spec.dtype == NUMBER else Kind.BITS)
    frame = Frame.like(shape, None)
    return frame.access(spec.shape, frame.dense_strides(spec.shape), spec.dtype)


class Task:
    """A fused task runs as one kernel, which may also sum an output to a smaller shape."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        shape: Shape,
        compute: str,
        fused: bool,
    ):
        self.graph, self.inputs, self.outputs = graph, inputs, outputs
        self.shape, self.compute, self.fused = shape, compute, fused
        # For what a mode derives from the task.
        self.cache: dict[Any, Any] = {}

    def usage(self, wanted: frozenset[int] = frozenset()) -> Usage:
        shapes = dict(enumerate(spec.shape for spec in self.inputs))
        # Two dynamic sizes may differ: one of them may be 1.
        is_known = self.shape != () and DYNAMIC not in self.shape
        return Usage(
            wanted,
            scalar=frozenset(position for position, own in shapes.items() if own == ()),
            full=frozenset(position for position, own in shapes.items() if is_known and own == self.shape),
        )

    def route(self, wanted: frozenset[int], *, has_forward: bool = True) -> Route:
        """For gradients at `wanted`. Bits take a forward kernel to pack them."""
        key = (wanted, self.fused and has_forward)
        route: Route = self.cache.get(key) or self.cache.setdefault(key, Route(self, *key))
        return route


class Route:
    """A task's forward, with what it saves, and the stages of its backward."""

    def __init__(self, task: Task, wanted: frozenset[int], with_bits: bool):
        self.task, self.wanted = task, wanted
        self.plan = (plan if with_bits else plan_without_bits)(task.graph, task.usage(wanted))
        outputs = [*task.outputs, *[Spec(task.shape, BITS)] * len(self.plan.bits)]
        self.forward = Task(self.plan.forward, task.inputs, outputs, task.shape, task.compute, task.fused)

    @cached_property
    def specs(self) -> dict[Node, Spec]:
        """Of every leaf that backward reads or fills."""
        task, backward = self.task, self.plan.backward
        specs = dict(zip((*backward.dys, *self.plan.bits), self.forward.outputs, strict=True))
        specs.update(zip(task.graph.inputs, task.inputs, strict=True))
        for node, like in (one for stage in backward.stages for one in stage.sums):
            finished = backward.finished_by(node) if task.fused else None
            dtype = task.compute if finished is None else task.inputs[finished].dtype
            specs[node] = Spec(broadcast([task.inputs[position].shape for position in like]), dtype)
        return specs

    @cached_property
    def stages(self) -> dict[Stage, Task]:
        return {stage: self._stage_task(stage) for stage in self.plan.backward.stages}

    def _stage_task(self, stage: Stage) -> Task:
        """The caller sums each output that this leaves in the stage's own shape."""
        task = self.task
        inputs = [self.specs[node] for node in stage.graph.inputs]
        is_first = self.plan.backward.dys[0] in stage.graph.inputs
        shape = task.shape if is_first else broadcast([spec.shape for spec in inputs])
        outputs = [
            spec if task.fused and access(spec, shape) else Spec(shape, task.compute)
            for spec in (self.specs[node] for node, _ in stage.sums)
        ]
        return Task(stage.graph, inputs, outputs, shape, task.compute, task.fused)
