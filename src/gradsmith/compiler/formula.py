"""A traced op: its values as a graph, and its rule."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gradsmith.compiler.graph import Node, const, leaf, leaves_of, rewrite, substitute, walk
from gradsmith.compiler.primitives import PRIMITIVES, REDUCTIONS, passed_through
from gradsmith.errors import GradsmithError

# The most operations that an op may have, its nested ops and their rules included.
SIZE_LIMIT = 5000
# The `dy` of an unused result. Unlike other zeros, it stays zero when it is multiplied by an infinity.
_NOTHING = const(0.0)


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
    """A traced rule: a gradient, or None, for each input of a formula."""

    dys: tuple[Node, ...]  # one for each value
    # The formula's leaves, then any noise that only the rule draws.
    operands: tuple[Node, ...]
    gradients: tuple[Node | None, ...]

    @cached_property
    def linear(self) -> tuple[bool, ...]:
        """For each input, whether its gradient is provably linear in the `dys` together."""
        nodes = [gradient for gradient in self.gradients if gradient is not None]
        linear = set(self.dys)
        for node in walk(nodes):
            if self._keeps_linear(node, linear):
                linear.add(node)
        return tuple(gradient is None or gradient in linear for gradient in self.gradients)

    def _keeps_linear(self, node: Node, linear: set[Node]) -> bool:
        """Whether `node` is linear in the `dys`, given which earlier nodes are."""
        if not node.args:
            return _is_zero(node)
        if (value := passed_through(node)) is not None or node.op == "call":
            return value in linear
        args = node.args[: PRIMITIVES[node.op].arity]
        return any(
            all(
                arg in linear if i in group else arg.leaves.isdisjoint(self.dys) for i, arg in enumerate(args)
            )
            for group in PRIMITIVES[node.op].linear_in
        )


@dataclass(frozen=True, eq=False)
class Formula:
    """An op traced with its fixed options, as a template that other graphs copy."""

    name: str
    inputs: tuple[Node, ...]
    options: tuple[Node, ...]
    noise: tuple[Noise, ...]
    values: tuple[Node, ...]
    trace_rule: Callable[["Formula"], Rule] | None
    is_tuple: bool = False  # whether its function returns one
    # The axes along which one use of it has a single value, though the leaves that it depends on do not.
    collapsed: tuple[int, ...] = ()

    @property
    def leaves(self) -> tuple[Node, ...]:
        return (*self.inputs, *self.options, *(noise.leaf for noise in self.noise))

    @cached_property
    def size(self) -> int:
        return count_operations(self.values)

    @cached_property
    def reduces(self) -> bool:
        return reduces(self.values)

    @cached_property
    def rule(self) -> Rule:
        """The op's rule, traced on demand because rules may call ops whose rules call ops without end."""
        assert self.trace_rule is not None
        return self.trace_rule(self)

    def call(self, operands: Sequence[Node]) -> tuple[Node, ...]:
        """The op's results where its leaves are `operands`."""
        values = substitute(self.values, dict(zip(self.leaves, operands, strict=True)))
        if self.trace_rule is None:
            pairs = zip(values, self.values, strict=True)
            return tuple(self.spread(value, operands, own.leaves) for value, own in pairs)
        call = Node("call", (*values, *operands), self)
        return (call,) if len(values) == 1 else tuple(Node("result", (call,), i) for i in range(len(values)))

    def spread(self, value: Node, operands: Sequence[Node], read: Collection[Node] = ()) -> Node:
        """`value` in the shape of all the inputs. Unless it reduces, it has that of those it has `read`."""
        for node, operand in zip(self.inputs, operands, strict=False):
            if operand.leaves and (self.reduces or node not in read):
                value = Node("spread", (value, operand))
        return value

    def gradients(self, dys: Mapping[int, Node], operands: Sequence[Node]) -> tuple[Node | None, ...]:
        """The rule's results where its leaves are `operands`, and `dys` for the values that are used."""
        rule = self.rule
        if len(operands) < len(rule.operands):
            raise GradsmithError(
                f"A rule calls `{self.name}`, whose own rule draws noise that its value does not, so that "
                f"rule has no derivative.\nWrap the call in `gs.stop_gradient`."
            )
        known = {dy: dys.get(index, _NOTHING) for index, dy in enumerate(rule.dys)}
        known.update(zip(rule.operands, operands, strict=True))
        given = iter(rewrite(filter(None, rule.gradients), _without_nothing, known))
        found = (node and next(given) for node in rule.gradients)
        return tuple(None if node is _NOTHING else node for node in found)


def operands_of(call: Node) -> tuple[Node, ...]:
    return call.args[len(call.attr.values) :]


def reduces(roots: Iterable[Node]) -> bool:
    return any(node.op in REDUCTIONS for node in walk(roots))


def _is_zero(node: Node) -> bool:
    return node.op == "const" and not node.is_condition and node.attr == 0


def _without_nothing(node: Node) -> Node:
    if passed_through(node) is _NOTHING:
        return _NOTHING
    if _NOTHING not in node.args or node.op not in PRIMITIVES:
        return node
    for group in PRIMITIVES[node.op].linear_in:
        if all(_is_zero(node.args[i]) for i in group) and any(node.args[i] is _NOTHING for i in group):
            return _NOTHING
    return node


def count_operations(roots: Sequence[Node]) -> int:
    return sum(1 for node in walk(roots) if node.args)


def too_large(name: str) -> GradsmithError:
    return GradsmithError(
        f"`{name}` has more than {SIZE_LIMIT} operations, the limit for one op. Loops and nested ops are "
        f"unrolled.\nSplit it into several ops, and call them one after another."
    )


def complete(formula: Formula) -> tuple[tuple[Node, ...], tuple[Noise, ...]]:
    """The formula's results and all its noise, once every rule that backward runs has been traced."""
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
        fresh = [leaf("noise") for _ in rule.operands[len(operands_of(node)) :]]
        noise.extend(Noise(one, leaves_of(node.args)) for one in fresh)
        return Node("call", (*node.args, *fresh), node.attr)

    return rewrite(formula.call(formula.leaves), with_rule_noise), tuple(noise)
