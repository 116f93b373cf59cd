"""Routes: a plan, applied to operands whose shapes, dtypes and strides are known."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gradsmith.compiler.differentiate import Backward, Stage, Usage, differentiate, with_history_inside
from gradsmith.compiler.graph import Graph, Node, Scan
from gradsmith.compiler.plan import plan, plan_without_bits
from gradsmith.kernels import runs
from gradsmith.kernels.layout import Frame
from gradsmith.runtime import operands
from gradsmith.runtime.operands import Shape

# Two more "dtypes": a Python float, and conditions packed eight to a byte.
NUMBER, BITS = "number", "bits"


class Spec(NamedTuple):
    """The layout of a tensor, or by default of a number."""

    shape: Shape = ()
    dtype: str = NUMBER
    strides: tuple[int, ...] | None = None  # in elements. None if it is contiguous

    @property
    def bytes(self) -> int:
        """The size in bytes of a dense tensor with this layout."""
        return -(-math.prod(self.shape) * (1 if self.dtype == BITS else operands.bits_of(self.dtype)) // 8)


@dataclass(frozen=True, eq=False)
class Pass:
    """One sweep of a graph over a frame. An output that is smaller than the frame is summed to its shape."""

    graph: Graph
    compute: str
    frame: Frame
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]

    @staticmethod
    def over(graph: Graph, compute: str, inputs: Sequence[Spec], result: str) -> "Pass":
        """The pass whose outputs have the inputs' broadcast shape, laid out like the first such input."""
        shape = operands.broadcast([spec.shape for spec in inputs])
        frame = Frame.like(shape, next((spec.strides for spec in inputs if spec.shape == shape), None))
        outputs = [Spec(shape, result)] * len(graph.outputs)
        if isinstance(graph, Scan):
            outputs[graph.sequences :] = [Spec(operands.one_step(shape, graph.axis), compute)] * len(
                graph.finals
            )
        return Pass(graph, compute, frame, inputs, outputs)

    @property
    def obstacle(self) -> str | None:
        """Why no kernel can do its reductions, if none can."""
        return runs.obstacle(self.graph, self.frame)

    def usage(self, wanted: Iterable[int] = ()) -> Usage:
        return operands.usage(wanted, [spec.shape for spec in self.inputs], self.frame.shape)

    def label(self, position: int) -> str:
        """An input's name, for an error."""
        return f"`{self.graph.inputs[position].attr}` of `{self.graph.name}`"


class Route:
    """The passes of one forward and its backward. It holds no tensors, so caching it frees them as usual.

    `wanted` has the positions of the inputs that need a gradient, and `dtypes` the dtype of each input's
    gradient. `with_bits` needs a forward that runs as planned, since that is what packs the bits.
    """

    def __init__(self, work: Pass, wanted: Iterable[int], dtypes: Sequence[str], *, with_bits: bool):
        self.work, self.wanted, self.dtypes = work, frozenset(wanted), dtypes
        self.unused: frozenset[int] = frozenset()
        self.plan = (plan if with_bits else plan_without_bits)(work.graph, work.usage(self.wanted))
        bits = [Spec(work.frame.shape, BITS)] * len(self.plan.bits)
        self.forward = replace(work, graph=self.plan.forward, outputs=[*work.outputs, *bits])

    def without(self, unused: frozenset[int]) -> "Route":
        """The same forward, with a backward for when the results at `unused` have no `dy`."""
        other = Route(self.work, self.wanted, self.dtypes, with_bits=False)
        backward = differentiate(self.work.graph, self.work.usage(self.wanted)._replace(unused=unused))
        other.plan, other.unused = replace(self.plan, backward=backward), unused
        return other

    @cached_property
    def given(self) -> dict[Node, Spec]:
        """What backward starts from: each `dy`, the saved inputs, then the bits."""
        work, planned = self.work, self.plan
        saved = {work.graph.inputs[position]: work.inputs[position] for position in planned.saved}
        bits = dict.fromkeys(planned.bits, Spec(work.frame.shape, BITS))
        dys = {dy: work.outputs[i] for i, dy in enumerate(planned.backward.dys) if i not in self.unused}
        return {**dys, **saved, **bits}

    @cached_property
    def backward(self) -> Backward:
        """The plan's backward as kernels run it. A scan's kernel recovers the states by itself."""
        return with_history_inside(self.plan.backward)

    @cached_property
    def stages(self) -> dict[Stage, Pass]:
        """The pass of each stage of `backward`."""
        work, backward = self.work, self.backward
        specs, passes = dict(self.given), {}
        for stage in backward.stages:
            for node, like in stage.sums:
                # A pass rounds a gradient only if nothing will be added to it.
                finished = backward.finished_by(node)
                shape = operands.broadcast([work.inputs[position].shape for position in like])
                specs[node] = Spec(shape, work.compute if finished is None else self.dtypes[finished])
            inputs = [specs[node] for node in stage.graph.inputs]
            is_first = isinstance(stage.graph, Scan) or stage.graph.inputs[0] in backward.dys
            frame = work.frame if is_first else Frame.like(inputs[0].shape, None)
            outputs = [specs[node] for node, _ in stage.sums]
            passes[stage] = Pass(stage.graph, work.compute, frame, inputs, outputs)
        return passes
