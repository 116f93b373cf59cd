"""Reverse mode.

Gradients are computed per element of the result, and summed over broadcast axes at the very end. That is only
right through linear steps. A rule that is not linear in `dy` has to see the sum first, so where its output is
smaller than the result, backward continues in a further stage, which has that output's shape.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add, or_

from gradsmith.compiler.differentiate.backward import Backward, Stage, Sum, Usage
from gradsmith.compiler.differentiate.gates import Gate, Gated, gate, total
from gradsmith.compiler.formula import operands_of
from gradsmith.compiler.graph import Graph, Node, Runs, apply, const, leaf, leaves_of, walk, where
from gradsmith.compiler.primitives import PRIMITIVES, REDUCTIONS, reduced_like
from gradsmith.compiler.simplify import simplify

# A *domain* is a shape, known only as the set of leaves whose shapes broadcast to it.
Domain = frozenset[Node]
# The gradient of one node, in each shape in which some of it has arrived.
Gradients = dict[Domain, Gated]


class Reverse:
    """One application of the chain rule, from a graph's outputs back to the inputs that need a gradient."""

    def __init__(self, graph: Graph, usage: Usage):
        self.graph, self.unused = graph, usage.unused
        self.wanted = frozenset(graph.inputs[position] for position in usage.wanted)
        self.full = frozenset(graph.inputs[position] for position in usage.full)
        self.whole = frozenset(graph.inputs) - {graph.inputs[position] for position in usage.scalar}
        self.incoming: dict[Node, dict[Domain, list[Gated]]] = defaultdict(lambda: defaultdict(list))
        self.outputs: dict[Domain, list[tuple[Sum, Node]]] = defaultdict(list)
        self.seeds: dict[Domain, list[Node]] = defaultdict(list)
        self.nonlinear: list[str] = []

    def backward(self) -> Backward:
        dys = tuple(leaf("dy") for _ in self.graph.outputs)
        seeds = {dys[i]: output for i, output in enumerate(self.graph.outputs) if i not in self.unused}
        self.seeds[self.whole].extend(seeds)
        self.propagate(seeds, may_be_unused=len(dys) > 1)
        reached = set(walk(seeds.values(), _unblocked_arguments)) & self.wanted
        gradients = tuple(self.finish(node) if node in reached else None for node in self.graph.inputs)
        # A gradient only ever moves to a domain with fewer leaves.
        domains = sorted(self.outputs, key=len, reverse=True)
        return Backward(dys, tuple(self.stage(domain) for domain in domains), gradients)

    def propagate(self, seeds: dict[Node, Node], *, may_be_unused: bool = False) -> None:
        for dy, output in seeds.items():
            self.incoming[output][self.whole].append(
                Gated(dy, None, apply("ne", dy, 0) if may_be_unused else None)
            )
        # For each call, the gradient of each of its results. A rule has to see them all at once.
        calls: dict[Node, dict[int, Gradients]] = defaultdict(dict)
        for node in reversed(walk(seeds.values())):
            if node.args and node in self.incoming and not self.wanted.isdisjoint(node.leaves):
                gradients = {domain: total(terms) for domain, terms in self.incoming.pop(node).items()}
                if node.op == "result":
                    calls[node.args[0]][node.attr] = gradients
                elif node.op == "call":
                    calls[node][0] = gradients
                else:
                    for domain, gradient in gradients.items():
                        self.through_primitive(node, domain, gradient)
            if node in calls:
                (self.through_linear if self.is_linear(node) else self.through_nonlinear)(
                    node, calls.pop(node)
                )

    def send(
        self, node: Node, domain: Domain, value: Node | None, through: Gate | None, alive: Node | None
    ) -> None:
        if value is not None and not self.wanted.isdisjoint(node.leaves):
            self.incoming[node][domain].append(Gated(value, through, alive))

    def is_linear(self, call: Node) -> bool:
        pairs = zip(operands_of(call), call.attr.rule.linear, strict=False)
        return all(linear or self.wanted.isdisjoint(operand.leaves) for operand, linear in pairs)

    def through_primitive(self, node: Node, domain: Domain, dy: Gated) -> None:
        primitive = PRIMITIVES[node.op]
        if primitive.derivative is None:
            return
        if primitive.reduces:
            dy = _summed(dy, node)
        values = primitive.derivative(dy.value, node, *node.args)
        conditions = primitive.gates(*node.args, *[node] * primitive.reduces) if primitive.gates else []
        for position, (arg, value) in enumerate(zip(node.args, values, strict=False)):
            condition = conditions[position] if conditions else None
            self.send(
                arg, domain, value, dy.gate if condition is None else gate(dy.gate, condition), dy.alive
            )

    def through_linear(self, call: Node, results: dict[int, Gradients]) -> None:
        """Passes gradients through a linear rule, once for each set of `dy`s that share their conditions."""
        alike: dict[tuple[Domain, Gate | None, Node | None], dict[int, Node]] = defaultdict(dict)
        for index, gradients in results.items():
            for domain, dy in gradients.items():
                if _mixes_elements(call):
                    dy = Gated(dy.closed())
                alike[domain, dy.gate, dy.alive][index] = dy.value
        operands = operands_of(call)
        for (domain, through, alive), dys in alike.items():
            for operand, value in zip(operands, call.attr.gradients(dys, operands), strict=False):
                self.send(operand, domain, value, through, alive)

    def through_nonlinear(self, call: Node, results: dict[int, Gradients]) -> None:
        """Passes gradients through a rule that is not linear in `dy`, and so must see their whole sum."""
        self.nonlinear.append(call.attr.name)
        inner, operands = self.domain(call), operands_of(call)
        dys = {
            index: self.gather(inner, {domain: gradient.closed() for domain, gradient in gradients.items()})
            for index, gradients in results.items()
        }
        opened = [self.taken(inner, gradients) for gradients in results.values()]
        taken = reduce(or_, filter(None, opened)) if all(opened) else None
        # Where the call is one value for a whole run, its rule sees the run's sum, and the run shares its
        # answer.
        runs = Runs(call.attr.collapsed) if call.attr.collapsed else None
        if runs:
            dys = {index: Node("sum", (dy,), runs) for index, dy in dys.items()}
            taken = taken and Node("amax", (where(taken, 1, 0),), runs) > 0
        may_be_unused = all(dy.alive for gradients in results.values() for dy in gradients.values())
        alive = reduce(or_, (apply("ne", dy, 0) for dy in dys.values())) if may_be_unused else None
        for operand, value in zip(operands, call.attr.gradients(dys, operands), strict=False):
            through = None
            if value is not None and taken is not None:
                # In a branch not taken, such a rule may still answer dy = 0 with a gradient. A finite one
                # counts, as it does when the ops are called one by one.
                through = gate(None, taken | (apply("isfinite", value) & apply("ne", value, 0)))
            if value is not None and runs:
                value = value / Node("sum", (const(1.0),), runs)
            self.send(operand, inner, value, through, alive)

    def taken(self, inner: Domain, gradients: Gradients) -> Node | None:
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


def _summed(dy: Gated, reduction: Node) -> Gated:
    """The gradient of a reduction's whole run. Gates close before the sum, and open again where any was."""
    value = reduced_like(reduction, "sum", dy.closed())
    opened = dy.gate and gate(None, reduced_like(reduction, "amax", where(dy.gate.is_open, 1, 0)) > 0)
    return Gated(value, opened, dy.alive and apply("ne", value, 0))


def _mixes_elements(call: Node) -> bool:
    """Whether the rule reduces `dy`, so that no gate can be carried through it."""
    rule = call.attr.rule
    nodes = walk(filter(None, rule.gradients))
    return any(node.op in REDUCTIONS and not node.leaves.isdisjoint(rule.dys) for node in nodes)


def _unblocked_arguments(node: Node) -> Sequence[Node]:
    """The arguments that a gradient can reach, which leaves out those for which a rule returns None.

    Such an input has no gradient at all. One behind a flat function, such as `floor`, gets zeros.
    """
    if node.op != "call":
        return node.args
    pairs = zip(operands_of(node), node.attr.rule.gradients, strict=False)
    return [operand for operand, gradient in pairs if gradient is not None]
