"""The plan of what forward saves for backward."""

from dataclasses import dataclass, replace

from gradsmith.compiler.differentiate import Backward, Stage, Usage, differentiate
from gradsmith.compiler.graph import Graph, Node, Scan, leaf, leaves_of, substitute, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.compiler.reductions import has_reductions

# With this many conditions, a half-precision input is no larger than their bits.
_BITS_PER_INPUT = 16


@dataclass(frozen=True, eq=False)
class Plan:
    """A forward, what it saves, and the backward that reads only that."""

    forward: Graph  # the op's outputs, then a condition for each of `bits`
    saved: tuple[int, ...]  # the positions of the inputs that backward reads
    bits: tuple[Node, ...]  # the leaves through which backward reads the saved conditions
    backward: Backward


def plan_without_bits(graph: Graph, usage: Usage) -> Plan:
    """The plan that saves the inputs themselves, for where no forward kernel can pack conditions."""
    backward = differentiate(graph, usage)
    return Plan(graph, backward.positions_read(graph), (), backward)


@per_graph
def plan(graph: Graph, usage: Usage) -> Plan:
    """The plan that saves least. If backward reads a full-size input only in conditions, it saves those.

    Some graphs always save their inputs. With several results, backward depends on which are used. The
    kernels of scans and reductions do not visit the elements in the one flat order that bits need.
    """
    if len(graph.outputs) > 1 or isinstance(graph, Scan) or has_reductions(graph):
        return plan_without_bits(graph, usage)
    backward = differentiate(graph, usage)
    bits: dict[Node, Node] = {}
    if backward.stages:
        # Later stages are smaller than the result, so they read no full-size input.
        first, *later = backward.stages
        full = frozenset(graph.inputs[position] for position in usage.full)
        conditions = _conditions_to_save(first.graph, frozenset(graph.inputs), full)
        bits = {condition: leaf("bit", is_condition=True) for condition in conditions}
        backward = replace(backward, stages=(_reading_bits(first, graph, bits), *later))
    saved = backward.positions_read(graph)
    return Plan(
        Graph(graph.name, graph.inputs, (*graph.outputs, *bits)), saved, tuple(bits.values()), backward
    )


def _conditions_to_save(stage: Graph, known: frozenset[Node], full: frozenset[Node]) -> list[Node]:
    def is_known_condition(node: Node) -> bool:
        return node.is_condition and node.op != "not" and node.leaves <= known

    # A call or a surrogate counts as reading its operands even if its value is a step: a second derivative
    # would need them. So bits replace an input only if the gradient is piecewise constant in it.
    outside = walk(stage.outputs, lambda node: () if is_known_condition(node) else node.args)
    avoidable = full - set(outside)
    combined = [node for node in outside if is_known_condition(node) and node.leaves & avoidable]

    def is_logic(node: Node) -> bool:
        return node.op in PRIMITIVES and PRIMITIVES[node.op].is_logic

    # Several combinations may be made of fewer comparisons.
    inside = walk(combined, lambda node: node.args if is_logic(node) else ())
    compared = [node for node in inside if not is_logic(node) and node.leaves & avoidable]
    fewest = min(combined, compared, key=len)
    return fewest if len(fewest) < _BITS_PER_INPUT * len(leaves_of(fewest) & avoidable) else []


def _reading_bits(stage: Stage, forward: Graph, bits: dict[Node, Node]) -> Stage:
    outputs = substitute(stage.graph.outputs, bits)
    read = leaves_of(outputs)
    inputs = [node for node in stage.graph.inputs if node in read or node not in forward.inputs]
    return Stage(Graph(stage.graph.name, (*inputs, *bits.values()), outputs), stage.sums)
