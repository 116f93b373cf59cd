"""Fitting a graph's reductions to the shapes of one call.

A user's `axis` counts in the shape of the reduced value, and an axis of size 1 has nothing to reduce. Once
that is settled, each reduction that is left acts on negative axes of the whole graph's shape. Its derivative
is then a sum over the same runs, and a batch axis in front changes nothing.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from gradsmith.compiler.extents import Extent, after_reducing, check_summed_once, collapsed_axes, long_axes
from gradsmith.compiler.formula import Formula, Rule, operands_of, reduces
from gradsmith.compiler.graph import Graph, Node, Runs, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.errors import GradsmithError

# Extents, or stand-ins for them, that broadcast to that of one value.
Parts = tuple[Any, ...]
# (a function of `extents`, its arguments) -> its result, or a stand-in for that.
Solver = Callable[..., Any]


@per_graph
def has_reductions(graph: Graph) -> bool:
    """Whether there is a reduction in the graph's values, or in the rules that its backward runs."""
    rules = [node.attr.rule for node in walk(graph.outputs) if node.op == "call"]
    return reduces([*graph.outputs, *(node for rule in rules for node in rule.gradients if node)])


@per_graph
def fitted(graph: Graph, extents: tuple[Extent, ...]) -> Graph:
    """The graph with its reductions fitted to inputs of these `extents`."""
    return fitted_by(_at_once, graph, extents)


def fitted_by(solve: Solver, graph: Graph, extents: Sequence[Any]) -> Graph:
    """As `fitted`, with the arithmetic on extents left to `solve`.

    An emitted module learns its shapes only when it runs, so its solver writes that arithmetic as source.
    """
    given = {node: (extent,) for node, extent in zip(graph.inputs, extents, strict=True)}
    return Graph(graph.name, graph.inputs, _fitted(solve, graph.name, graph.outputs, given)[0])


def _at_once(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ValueError as error:
        raise GradsmithError(str(error)) from None


def _together(parts: Iterable[Parts]) -> Parts:
    return tuple(dict.fromkeys(chain.from_iterable(parts)))


def _fitted(
    solve: Solver, name: str, roots: Sequence[Node], given: Mapping[Node, Parts]
) -> tuple[tuple[Node, ...], list[Parts]]:
    new: dict[Node, Node] = {}
    parts = dict(given)
    for node in walk(roots):
        args = tuple(new[arg] for arg in node.args)
        if node not in given:
            parts[node] = _together(parts[arg] for arg in node.args)
        if node.op in REDUCTIONS and len(args) > 1:
            axes = solve(long_axes, f"`{name}` takes `{node.op}`", node.attr.axes, parts[node.args[1]])
            group = node.attr.group
            new[node] = Node(node.op, args[:1], Runs(axes, group)) if axes and group != 1 else args[0]
            if not group:
                parts[node] = (solve(after_reducing, axes, parts[node]),)
        elif node.op == "call":
            operands = [parts[operand] for operand in operands_of(node)]
            own, whole = _together(operands), _together(given[leaf] for leaf in given if leaf in node.leaves)
            collapsed = () if set(whole) <= set(own) else solve(collapsed_axes, own, whole)
            rule = partial(_fitted_rule, solve, node.attr, operands)
            new[node] = Node("call", args, replace(node.attr, trace_rule=rule, collapsed=collapsed))
        else:
            new[node] = node if args == node.args else Node(node.op, args, node.attr)
    return tuple(new[root] for root in roots), [parts[root] for root in roots]


def _fitted_rule(solve: Solver, formula: Formula, operands: Sequence[Parts], _: Formula) -> Rule:
    rule = formula.rule
    given = {
        **dict.fromkeys((*rule.dys, *rule.operands), _together(operands)),
        **dict(zip(rule.operands, operands, strict=False)),
    }
    positions = [position for position, gradient in enumerate(rule.gradients) if gradient is not None]
    nodes, parts = _fitted(solve, formula.name, [*filter(None, rule.gradients)], given)
    for position, node, own in zip(positions, nodes, parts, strict=True):
        for one in walk([node]):
            if one.op == "sum" and not one.leaves.isdisjoint(rule.dys):
                kept = _together([own, operands[position]])
                solve(check_summed_once, formula.name, formula.inputs[position].attr, one.attr.axes, kept)
    found = dict(zip(positions, nodes, strict=True))
    return replace(rule, gradients=tuple(found.get(position) for position in range(len(rule.gradients))))
