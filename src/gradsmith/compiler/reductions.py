"""Fitting a graph's reductions to the shapes of one call.

A user's `axis` counts in the shape of the reduced value, and an axis of size 1 has nothing to reduce. Once
that is settled, each reduction that is left acts on negative axes of the whole graph's shape. Its derivative
is then a sum over the same runs, and a batch axis in front changes nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from gradsmith.compiler.formula import Formula, Rule, operands_of, reduces
from gradsmith.compiler.graph import Graph, Node, Runs, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.errors import GradsmithError

# For each axis of a shape, whether its size is other than 1.
Extent = tuple[bool, ...]
# As `Runs.axes`: every axis but the first, whatever the rank.
ALL_BUT_FIRST = "all but the first"


@per_graph
def has_reductions(graph: Graph) -> bool:
    """In its values, or in the rules that its backward runs."""
    rules = [node.attr.rule for node in walk(graph.outputs) if node.op == "call"]
    return reduces([*graph.outputs, *(node for rule in rules for node in rule.gradients if node)])


@per_graph
def fitted(graph: Graph, extents: tuple[Extent, ...]) -> Graph:
    """`extents` has one for each input."""
    outputs, _ = _fitted(graph.name, graph.outputs, dict(zip(graph.inputs, extents, strict=True)))
    return Graph(graph.name, graph.inputs, outputs)


def joined(extents: Sequence[Extent]) -> Extent:
    """That of the shapes broadcast together."""
    return tuple(map(any, zip_longest(*map(reversed, extents), fillvalue=False)))[::-1]


def _fitted(
    name: str, roots: Sequence[Node], given: Mapping[Node, Extent]
) -> tuple[tuple[Node, ...], list[Extent]]:
    new: dict[Node, Node] = {}
    extents = dict(given)
    for node in walk(roots):
        args = tuple(new[arg] for arg in node.args)
        if node not in given:
            extents[node] = joined([extents[arg] for arg in node.args])
        if node.op in REDUCTIONS and len(args) > 1:
            axes, group = _axes(name, node, extents[node.args[1]]), node.attr.group
            new[node] = Node(node.op, args[:1], Runs(axes, group)) if axes and group != 1 else args[0]
            own = extents[node]
            extents[node] = tuple(
                is_long and bool(group or i not in axes) for i, is_long in enumerate(own, -len(own))
            )
        elif node.op == "call":
            operands = [extents[operand] for operand in operands_of(node)]
            own, whole = joined(operands), joined([given[leaf] for leaf in node.leaves])
            collapsed = tuple(axis for axis in range(-len(own), 0) if whole[axis] and not own[axis])
            rule = partial(_fitted_rule, node.attr, operands)
            new[node] = Node("call", args, replace(node.attr, trace_rule=rule, collapsed=collapsed))
        else:
            new[node] = node if args == node.args else Node(node.op, args, node.attr)
    return tuple(new[root] for root in roots), [extents[root] for root in roots]


def _fitted_rule(formula: Formula, operands: Sequence[Extent], _: Formula) -> Rule:
    rule, whole = formula.rule, joined(operands)
    given = {
        **dict.fromkeys((*rule.dys, *rule.operands), whole),
        **dict(zip(rule.operands, operands, strict=False)),
    }
    positions = [position for position, gradient in enumerate(rule.gradients) if gradient is not None]
    nodes, extents = _fitted(formula.name, [*filter(None, rule.gradients)], given)
    for position, node, extent in zip(positions, nodes, extents, strict=True):
        sums = [one for one in walk([node]) if one.op == "sum" and not one.leaves.isdisjoint(rule.dys)]
        kept = joined([extent, operands[position], (False,) * len(whole)])
        if not all(kept[axis] for one in sums for axis in one.attr.axes):
            raise GradsmithError(
                f"The rule of `{formula.name}` sums the gradient of `{formula.inputs[position].attr}` over "
                f"an axis "
                f"along which that input is broadcast. gradsmith does that sum too, so it would count "
                f"twice.\nReturn a gradient for each element of the result."
            )
    found = dict(zip(positions, nodes, strict=True))
    return replace(rule, gradients=tuple(found.get(position) for position in range(len(rule.gradients))))


def _axes(name: str, reduction: Node, extent: Extent) -> tuple[int, ...]:
    """The reduction's axes, negative, without those of size 1."""
    rank, given = len(extent), reduction.attr.axes
    if given is None:
        given = range(rank)
    elif given == ALL_BUT_FIRST:
        given = range(1, max(rank, 2))
    axes = [axis % rank - rank for axis in given if -rank <= axis < rank]
    if len(set(axes)) < len(given):
        fault = "names an axis twice" if len(axes) == len(given) else "is out of range"
        listed = given[0] if len(given) == 1 else tuple(given)
        raise GradsmithError(
            f"`{name}` takes `{reduction.op}` over `axis={listed}` of a value with {rank} axes, and that "
            f"{fault}.\n"
            f"`axis` counts in the shape of the inputs that the value depends on. Pass other axes, or other "
            f"inputs."
        )
    return tuple(sorted(axis for axis in axes if extent[axis]))
