"""Reverse differentiation, and forward mode derived from it.

Gradients are computed per element of the result, and summed over broadcast axes at the very end. That is only
right through linear steps. A rule that is not linear in `dy` has to see the sum first, so where its output is
smaller than the result, backward continues in a further stage, which has that output's shape.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import NamedTuple, TypeVar

from gradsmith.compiler.gates import Gate, Gated, gate, total
from gradsmith.compiler.graph import Graph, Node, apply, const, leaf, leaves_of, walk, where
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.compiler.simplify import simplify
from gradsmith.errors import GradsmithError

T = TypeVar("T")

# A shape, known as the leaves that broadcast to it.
Domain = frozenset[Node]


class Usage(NamedTuple):
    """What is known of one call, as positions among a graph's inputs."""

    wanted: frozenset[int]  # these need a gradient
    scalar: frozenset[int] = frozenset()  # these have no axes
    full: frozenset[int] = frozenset()  # these have the result's shape


class Sum(NamedTuple):
    """Where an output of a stage goes: summed to the shape of the inputs at `like`, and added to `leaf`."""

    leaf: Node
    like: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """One elementwise graph of a backward. Its first input is a gradient, which gives it its shape."""

    graph: Graph
    sums: tuple[Sum, ...]


@dataclass(frozen=True, eq=False)
class Backward:
    """The gradient of a graph, as stages that run in order."""

    dys: tuple[Node, ...]  # a leaf for each output of the forward graph
    stages: tuple[Stage, ...]
    gradients: tuple[Node | None, ...]  # for each input of the forward graph, the leaf that its sums fill

    def reads(self, node: Node) -> bool:
        return any(node in stage.graph.inputs for stage in self.stages)

    def positions_read(self, forward: Graph) -> tuple[int, ...]:
        return tuple(position for position, node in enumerate(forward.inputs) if self.reads(node))

    def finished_by(self, node: Node) -> int | None:
        """The input whose whole gradient this one sum is, if any. A kernel can round that at once."""
        writers = sum(one.leaf is node for stage in self.stages for one in stage.sums)
        return self.gradients.index(node) if writers == 1 and node in self.gradients else None

    def run(
        self, known: Mapping[Node, T], run_stage: Callable[[Stage, list[T]], Sequence[T]]
    ) -> list[T | None]:
        """The gradients, given a tensor for every leaf read and a function that returns a stage's sums."""
        known = dict(known)
        for stage in self.stages:
            results = run_stage(stage, [known[node] for node in stage.graph.inputs])
            for (node, _), result in zip(stage.sums, results, strict=True):
                known[node] = add(known[node], result) if node in known else result
        return [None if node is None else known[node] for node in self.gradients]


@per_graph
def differentiate(graph: Graph, usage: Usage) -> Backward:
    return _Reverse(graph, usage).backward()


@per_graph
def tangents(graph: Graph, moving: tuple[int, ...]) -> Graph:
    """Forward mode: a graph from the inputs, and a tangent for each at `moving`, to the outputs' tangents.

    An elementwise Jacobian is diagonal, so it equals its transpose: a tangent can take the place of `dy`.
    """
    seeds = {position: leaf(f"d{graph.inputs[position].attr}") for position in moving}
    outputs = []
    for output in graph.outputs:
        terms = [
            term
            for position, seed in seeds.items()
            for term in _Tangent(graph, Usage(frozenset({position}))).terms(output, seed, position)
        ]
        outputs.append(reduce(add, terms) if terms else const(0.0))
    return Graph(f"{graph.name}_tangent", (*graph.inputs, *seeds.values()), simplify(outputs))


@per_graph
def nonlinear_rule(graph: Graph, wanted: frozenset[int]) -> str | None:
    """The name of an op whose rule is on the way to the inputs at `wanted`, and is not linear in `dy`."""
    reverse = _Reverse(graph, Usage(wanted))
    reverse.backward()
    return next(iter(reverse.nonlinear), None)


def no_forward_mode(name: str) -> GradsmithError:
    return GradsmithError(
        f"`{name}` has no forward-mode derivative, because its rule is not linear in `dy`.\n"
        f"Use reverse mode (`grad`, `vjp` or `jacrev`), or give it a linear rule with `with_grad`."
    )


class _Reverse:
    """One sweep from the outputs to the wanted inputs."""

    def __init__(self, graph: Graph, usage: Usage):
        self.graph = graph
        self.wanted = frozenset(graph.inputs[position] for position in usage.wanted)
        self.full = frozenset(graph.inputs[position] for position in usage.full)
        self.whole = frozenset(graph.inputs) - {graph.inputs[position] for position in usage.scalar}
        self.incoming: dict[Node, dict[Domain, list[Gated]]] = defaultdict(lambda: defaultdict(list))
        self.outputs: dict[Domain, list[tuple[Sum, Node]]] = defaultdict(list)
        self.seeds: dict[Domain, list[Node]] = defaultdict(list)
        self.nonlinear: list[str] = []

    def backward(self) -> Backward:
        dys = tuple(leaf("dy") for _ in self.graph.outputs)
        self.seeds[self.whole].extend(dys)
        self.sweep(dict(zip(dys, self.graph.outputs, strict=True)))
        reached = set(walk(self.graph.outputs, _unblocked_arguments)) & self.wanted
        gradients = tuple(self.finish(node) if node in reached else None for node in self.graph.inputs)
        # A gradient only ever moves to a domain with fewer leaves.
        domains = sorted(self.outputs, key=len, reverse=True)
        return Backward(dys, tuple(self.stage(domain) for domain in domains), gradients)

    def sweep(self, seeds: dict[Node, Node]) -> None:
        for dy, output in seeds.items():
            self.incoming[output][self.whole].append(Gated(dy))
        for node in reversed(walk(seeds.values())):
            if not node.args or node not in self.incoming or self.wanted.isdisjoint(node.leaves):
                continue
            gradients = {domain: total(terms) for domain, terms in self.incoming.pop(node).items()}
            if node.op == "call" and not self.is_linear(node):
                self.through_nonlinear(node, gradients)
            else:
                for domain, gradient in gradients.items():
                    self.through_linear(node, domain, gradient)

    def send(self, node: Node, domain: Domain, value: Node | None, through: Gate | None) -> None:
        if value is not None and not self.wanted.isdisjoint(node.leaves):
            self.incoming[node][domain].append(Gated(value, through))

    def is_linear(self, call: Node) -> bool:
        pairs = zip(call.args[1:], call.attr.rule.linear, strict=False)
        return all(linear or self.wanted.isdisjoint(operand.leaves) for operand, linear in pairs)

    def through_linear(self, node: Node, domain: Domain, dy: Gated) -> None:
        if node.op == "call":
            for operand, value in zip(
                node.args[1:], node.attr.gradients(dy.value, node.args[1:]), strict=False
            ):
                self.send(operand, domain, value, dy.gate)
            return
        primitive = PRIMITIVES[node.op]
        if primitive.derivative is None:
            return
        values = primitive.derivative(dy.value, node, *node.args)
        conditions = primitive.gates(*node.args) if primitive.gates else [None] * len(values)
        for arg, value, condition in zip(node.args, values, conditions, strict=True):
            self.send(arg, domain, value, dy.gate if condition is None else gate(dy.gate, condition))

    def through_nonlinear(self, call: Node, gradients: dict[Domain, Gated]) -> None:
        self.nonlinear.append(call.attr.name)
        inner = self.domain(call)
        dy = self.gather(inner, {domain: gradient.closed() for domain, gradient in gradients.items()})
        taken = self.taken(inner, gradients)
        for operand, value in zip(call.args[1:], call.attr.gradients(dy, call.args[1:]), strict=False):
            through = None
            if value is not None and taken is not None:
                # In a branch not taken, such a rule may still answer dy = 0 with a gradient. A finite one
                # counts, as it does when the ops are called one by one.
                through = gate(None, taken | (apply("isfinite", value) & apply("ne", value, 0)))
            self.send(operand, inner, value, through)

    def taken(self, inner: Domain, gradients: dict[Domain, Gated]) -> Node | None:
        """Where any of `gradients` is open, in the shape of `inner`. None if one is open everywhere."""
        opened = {domain: dy.gate.is_open for domain, dy in gradients.items() if dy.gate is not None}
        if len(opened) < len(gradients):
            return None
        conditions = [opened.pop(inner)] if inner in opened else []
        if opened:
            conditions.append(
                self.gather(inner, {d: where(is_open, 1, 0) for d, is_open in opened.items()}) > 0
            )
        return reduce(or_, conditions)

    def gather(self, inner: Domain, values: dict[Domain, Node]) -> Node:
        """The sum of `values`, in the shape of `inner`."""
        terms = [values[inner]] if inner in values else []
        if len(values) > len(terms):
            target = Sum(leaf("summed"), self.positions(inner))
            self.seeds[inner].append(target.leaf)
            terms.append(target.leaf)
            for domain, value in values.items():
                if domain != inner:
                    self.outputs[domain].append((target, value))
        return reduce(add, terms)

    def finish(self, node: Node) -> Node:
        target = Sum(leaf(f"d{node.attr}"), self.positions(frozenset({node})))
        for domain, terms in (self.incoming[node] or {self.whole: [Gated(const(0.0))]}).items():
            self.outputs[domain].append((target, total(terms).closed()))
        return target.leaf

    def domain(self, node: Node) -> Domain:
        return node.leaves & self.whole if self.full.isdisjoint(node.leaves) else self.whole

    def positions(self, domain: Domain) -> tuple[int, ...]:
        return tuple(position for position, node in enumerate(self.graph.inputs) if node in domain)

    def stage(self, domain: Domain) -> Stage:
        sums, values = zip(*self.outputs[domain], strict=True)
        outputs = simplify(values)
        read = leaves_of(outputs)
        inputs = (*self.seeds[domain], *(node for node in self.graph.inputs if node in read))
        return Stage(Graph(f"{self.graph.name}_backward", inputs, outputs), sums)


class _Tangent(_Reverse):
    def terms(self, output: Node, seed: Node, position: int) -> list[Node]:
        self.sweep({seed: output})
        return [total(terms).closed() for terms in self.incoming[self.graph.inputs[position]].values()]

    def through_nonlinear(self, call: Node, gradients: dict[Domain, Gated]) -> None:
        raise no_forward_mode(call.attr.name)


def _unblocked_arguments(node: Node) -> Sequence[Node]:
    """An input that only a rule's None leads to has no gradient. One behind a flat function gets zeros."""
    if node.op != "call":
        return node.args
    pairs = zip(node.args[1:], node.attr.rule.gradients, strict=False)
    return [operand for operand, gradient in pairs if gradient is not None]
