"""The derivatives of a graph, in reverse and in forward mode. Each is made of graphs again."""

from gradsmith.compiler.differentiate import forward, scans
from gradsmith.compiler.differentiate.backward import Backward, Stage, Usage
from gradsmith.compiler.differentiate.forward import no_forward_mode
from gradsmith.compiler.differentiate.reverse import Reverse
from gradsmith.compiler.differentiate.scans import with_history_inside
from gradsmith.compiler.graph import Graph, Scan, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import REDUCTIONS

__all__ = [
    "Backward",
    "Stage",
    "Usage",
    "differentiate",
    "no_forward_mode",
    "nonlinear_rule",
    "tangents",
    "why_no_slope",
    "with_history_inside",
]


@per_graph
def differentiate(graph: Graph, usage: Usage) -> Backward:
    """Reverse mode: the backward of a graph, for calls that fit `usage`."""
    return scans.backward(graph, usage) if isinstance(graph, Scan) else Reverse(graph, usage).backward()


@per_graph
def tangents(graph: Graph, moving: tuple[int, ...]) -> Graph:
    """Forward mode: a graph from the inputs, and a tangent for each at `moving`, to the outputs' tangents."""
    return scans.tangents(graph, moving) if isinstance(graph, Scan) else forward.tangents(graph, moving)


@per_graph
def nonlinear_rule(graph: Graph, wanted: frozenset[int]) -> str | None:
    """The name of an op whose rule is on the way to the inputs at `wanted`, and is not linear in `dy`."""
    if isinstance(graph, Scan):
        return nonlinear_rule(graph.step, wanted.union(graph.positions))
    reverse = Reverse(graph, Usage(wanted))
    reverse.backward()
    return next(iter(reverse.nonlinear), None)


@per_graph
def why_no_slope(graph: Graph, wanted: frozenset[int]) -> str | None:
    """Why the gradients at `wanted` are not just `dy` times a slope for each element, if they are not."""
    if (culprit := nonlinear_rule(graph, wanted)) is not None:
        return f"The rule of `{culprit}` is not linear in `dy`"
    nodes = walk(node for stage in differentiate(graph, Usage(wanted)).stages for node in stage.graph.outputs)
    if any(node.op in REDUCTIONS and not node.leaves.issubset(graph.inputs) for node in nodes):
        return f"The gradient of `{graph.name}` flows through a reduction"
    return None
