"""Forward mode, derived from reverse mode, so that a rule holds in both."""

from collections.abc import Collection
from functools import reduce
from operator import add

from gradsmith.compiler.differentiate.backward import Usage
from gradsmith.compiler.differentiate.gates import total
from gradsmith.compiler.differentiate.reverse import Gradients, Reverse
from gradsmith.compiler.graph import Graph, Node, const, leaf, rewrite, walk
from gradsmith.compiler.primitives import REDUCTIONS, passed_through
from gradsmith.compiler.simplify import simplify
from gradsmith.errors import GradsmithError


def tangents(graph: Graph, moving: tuple[int, ...], states: Collection[int] = ()) -> Graph:
    """The graph of the outputs' tangents.

    In a scan's step, `states` are the positions whose tangent is zero until something that moves reaches
    them. Such a zero makes no NaN, even where the slope is infinite.
    """
    seeds = {position: leaf(f"d{graph.inputs[position].attr}") for position in moving}
    outputs = []
    for output in graph.outputs:
        terms = [term for at, seed in seeds.items() for term in _terms(graph, output, at, seed, at in states)]
        outputs.append(reduce(add, terms) if terms else const(0.0))
    return Graph(f"{graph.name}_tangent", (*graph.inputs, *seeds.values()), simplify(outputs))


def no_forward_mode(name: str) -> GradsmithError:
    return GradsmithError(
        f"`{name}` has no forward-mode derivative, because its rule is not linear in `dy`.\n"
        f"Use reverse mode (`grad`, `vjp` or `jacrev`), or give it a linear rule with `with_grad`."
    )


def _terms(graph: Graph, output: Node, position: int, tangent: Node, is_state: bool) -> list[Node]:
    """The terms of the output's tangent that come from one input. They are the transpose of backward."""
    terms = _Linear(graph, Usage(frozenset({position}))).terms(output, tangent, may_be_unused=is_state)
    if not any(node.op in REDUCTIONS and tangent in node.leaves for node in walk(terms)):
        # The Jacobian is diagonal, and so its own transpose: the tangent can take the place of `dy`.
        return terms
    # Backward is linear in `dy`, so its own backward by `dy` is its transpose. What it does to `dy` counts
    # by value: the rules of the ops that it calls play no part.
    dy = leaf("dy")
    plain = rewrite(
        terms, lambda node: passed_through(node) or node if dy in node.leaves else node, {tangent: dy}
    )
    linear = Graph(graph.name, (dy, *graph.inputs), plain)
    return [term for one in plain for term in _Linear(linear, Usage(frozenset({0}))).terms(one, tangent)]


class _Linear(Reverse):
    """Reverse mode to a single input. It refuses a rule that is not linear in `dy`."""

    def terms(self, output: Node, seed: Node, *, may_be_unused: bool = False) -> list[Node]:
        self.propagate({seed: output}, may_be_unused=may_be_unused)
        (wanted,) = self.wanted
        return [total(terms).closed() for terms in self.incoming[wanted].values()]

    def through_nonlinear(self, call: Node, results: dict[int, Gradients]) -> None:
        raise no_forward_mode(call.attr.name)
