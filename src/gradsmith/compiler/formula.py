"""A traced op: its value as a graph, and its rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gradsmith.compiler.graph import Node, leaf, leaves_of, rewrite, substitute, walk
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.errors import GradsmithError

# The most operations that an op may have, its nested ops and their rules included.
SIZE_LIMIT = 5000


class Origin(NamedTuple):
    """A nested call inside which a draw is made."""

    function: object
    name: str
    # The draw's position among those of that op, or -1 if only a rule makes it.
    position: int
    operands: tuple[Node, ...]
    is_vjp: bool


class Noise(NamedTuple):
    """A leaf that the framework fills with uniform noise, in the shape of `like` broadcast together."""

    leaf: Node
    like: frozenset[Node]
    # From the outermost call inwards.
    origins: tuple[Origin, ...] = ()


@dataclass(frozen=True, eq=False)
class Rule:
    """A gradient, or None, for each input of a formula."""

    dy: Node
    # The formula's leaves, then any noise that only the rule draws.
    operands: tuple[Node, ...]
    gradients: tuple[Node | None, ...]

    @cached_property
    def linear(self) -> tuple[bool, ...]:
        """For each input, whether its gradient is provably linear in `dy`."""
        nodes = [gradient for gradient in self.gradients if gradient is not None]
        linear = {self.dy}
        for node in walk(nodes):
            if self._keeps_linear(node, [arg in linear for arg in node.args]):
                linear.add(node)
        return tuple(gradient is None or gradient in linear for gradient in self.gradients)

    def _keeps_linear(self, node: Node, linear: list[bool]) -> bool:
        """Whether `node` is linear in `dy`, given which of its arguments are."""
        if not node.args:
            return node.op == "const" and not node.is_condition and node.attr == 0
        if node.op == "call" or PRIMITIVES[node.op].passes_through:
            return linear[0]
        return any(
            all(linear[i] if i in group else self.dy not in arg.leaves for i, arg in enumerate(node.args))
            for group in PRIMITIVES[node.op].linear_in
        )


@dataclass(frozen=True, eq=False)
class Formula:
    """An op traced with its fixed options, as a template that other graphs copy."""

    name: str
    inputs: tuple[Node, ...]
    options: tuple[Node, ...]
    noise: tuple[Noise, ...]
    value: Node
    trace_rule: Callable[["Formula"], Rule] | None

    @property
    def leaves(self) -> tuple[Node, ...]:
        return (*self.inputs, *self.options, *(noise.leaf for noise in self.noise))

    @cached_property
    def size(self) -> int:
        return count_operations([self.value])

    @cached_property
    def rule(self) -> Rule:
        """Traced on demand, because rules may call ops whose rules call ops without end."""
        assert self.trace_rule is not None
        return self.trace_rule(self)

    def call(self, operands: Sequence[Node]) -> Node:
        """The op's result where its leaves are `operands`."""
        (value,) = substitute([self.value], dict(zip(self.leaves, operands, strict=True)))
        if self.trace_rule is not None:
            return Node("call", (value, *operands), self)
        for operand in operands[: len(self.inputs)]:
            if not operand.leaves <= value.leaves:
                value = Node("spread", (value, operand))
        return value

    def gradients(self, dy: Node, operands: Sequence[Node]) -> tuple[Node | None, ...]:
        """The rule's results where its leaves are `dy` and `operands`."""
        rule = self.rule
        if len(operands) < len(rule.operands):
            raise GradsmithError(
                f"A rule calls `{self.name}`, whose own rule draws noise that its value does not, so that "
                f"rule has no derivative.\nWrap the call in `gs.stop_gradient`."
            )
        known = {rule.dy: dy, **dict(zip(rule.operands, operands, strict=True))}
        given = iter(substitute((node for node in rule.gradients if node is not None), known))
        return tuple(None if node is None else next(given) for node in rule.gradients)


def count_operations(roots: Sequence[Node]) -> int:
    return sum(1 for node in walk(roots) if node.args)


def too_large(name: str) -> GradsmithError:
    return GradsmithError(
        f"`{name}` has more than {SIZE_LIMIT} operations, the limit for one op. Loops and nested ops are "
        f"unrolled.\nSplit it into several ops, and call them one after another."
    )


def complete(formula: Formula) -> tuple[Node, tuple[Noise, ...]]:
    """The formula's result and all its noise, once every rule that backward runs has been traced."""
    noise = list(formula.noise)
    size = formula.size

    def with_rule_noise(node: Node) -> Node:
        nonlocal size
        if node.op != "call":
            return node
        rule = node.attr.rule
        size += count_operations([gradient for gradient in rule.gradients if gradient is not None])
        if size > SIZE_LIMIT:
            raise too_large(formula.name)
        fresh = [leaf("noise") for _ in rule.operands[len(node.args) - 1 :]]
        noise.extend(Noise(one, leaves_of(node.args)) for one in fresh)
        return Node("call", (*node.args, *fresh), node.attr)

    (result,) = rewrite([formula.call(formula.leaves)], with_rule_noise)
    return result, tuple(noise)
