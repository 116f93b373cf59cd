"""Expression graphs, and the walks that every pass is built on.

No walk recurses, so a graph may be as deep as it is large.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

# The primitives whose result is a bool. `primitives` fills this in from its records.
CONDITIONS: set[str] = set()


class Node:
    """One immutable value per element: a float, or a bool if `is_condition`.

    `op` is the name of a primitive, or one of:

    - "leaf": a value given at run time; `attr` is its name.
    - "const": `attr` is a Python float or bool.
    - "call": a use of an op that has a rule. `args` are its values, then its operands; `attr` is its formula.
      If it has one value, it stands for that.
    - "result": value number `attr` of a call that has several.

    A node has a value for each element of its `leaves`, broadcast together. A reduction repeats its value
    over each run. Nodes compare by identity.
    """

    __slots__ = ("args", "attr", "is_condition", "leaves", "op")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any = None, *, is_condition: bool = False):
        self.op = op
        self.args = args
        self.attr = attr
        self.is_condition = is_condition or op in CONDITIONS
        self.leaves: frozenset[Node] = frozenset({self}) if op == "leaf" else leaves_of(args)

    def __repr__(self) -> str:
        return f"<{self.op}>" if self.args else f"<{self.op} {self.attr}>"

    def __add__(self, other: Term) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Term) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Term) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __lt__(self, other: Term) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Term) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Term) -> Node:
        return apply("gt", self, other)

    def __ge__(self, other: Term) -> Node:
        return apply("ge", self, other)

    def __and__(self, other: Node) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Node) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)


Term = Node | float


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from leaves to outputs. Every output has the shape of all the inputs, broadcast together."""

    name: str
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # The results of `memo.per_graph` functions. Nothing else reads or writes this.
    memos: dict[object, object] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Graph):
    """A graph that is run once for each index of the time axis. Its nodes describe one step.

    An input that lacks that axis, or has size 1 there, is shared by all steps. The outputs are *sequences*,
    which have a value for each step, and then the last value of each state in `finals`. Those keep a time
    axis of size 1, and stay in the compute dtype.
    """

    axis: int  # negative, so that a batch axis can be put in front
    states: tuple[Node, ...]  # leaves. One that is also an input starts from that, and the others from zero
    nexts: tuple[Node, ...]  # for each state, its value in the next step
    finals: tuple[int, ...]
    is_reversed: bool = False
    clock: Node | None = None  # an input that nothing reads. It has the time axis and no other
    # In a kernel's backward: the forward scan to replay first, and the leaves that stand for its sequences.
    history: tuple[Scan, tuple[Node, ...]] | None = None

    @property
    def sequences(self) -> int:
        return len(self.outputs) - len(self.finals)

    @cached_property
    def step(self) -> Graph:
        """One step as a graph, from the inputs, history and states to the sequences and then `nexts`."""
        leaves = (*self.inputs, *(self.history[1] if self.history else ()), *self.states)
        return Graph(self.name, tuple(dict.fromkeys(leaves)), (*self.outputs[: self.sequences], *self.nexts))

    @cached_property
    def start(self) -> Graph:
        """The graph that returns the first states. Evaluating it gives them a step's shape and dtype."""
        return Graph(f"{self.name}_start", self.states, self.states)

    @property
    def positions(self) -> list[int]:
        """The position of each state among the step's inputs."""
        return [self.step.inputs.index(state) for state in self.states]

    def reads(self, node: Node) -> bool:
        """Whether the value of this input matters, and not only its shape."""
        is_read = node in self.states or node in leaves_of(self.step.outputs)
        return is_read or (self.history is not None and self.history[0].reads(node))

    def changed(self, **fields: Any) -> Scan:
        return replace(self, memos={}, **fields)


class Runs(NamedTuple):
    """The `attr` of a reduction: which elements it combines. A *run* is one set of them.

    As the user wrote it, `axes` count in the shape of the node's second argument. `reductions.fitted` drops
    that argument, and leaves negative axes of the whole graph's shape.
    """

    axes: Any
    group: int | None = None  # with one axis: how many neighbours make a run


def leaf(name: str, *, is_condition: bool = False) -> Node:
    return Node("leaf", (), name, is_condition=is_condition)


def const(value: float | bool) -> Node:
    return Node("const", (), value, is_condition=isinstance(value, bool))


def apply(op: str, *args: Term) -> Node:
    return Node(op, tuple(arg if isinstance(arg, Node) else const(float(arg)) for arg in args))


def where(condition: Node, chosen: Term, otherwise: Term) -> Node:
    return apply("where", condition, chosen, otherwise)


def leaves_of(nodes: Iterable[Node]) -> frozenset[Node]:
    found: frozenset[Node] = frozenset()
    for node in nodes:
        # Share sets where possible: most nodes of a long chain have the same leaves.
        if not node.leaves <= found:
            found = node.leaves if found <= node.leaves else found | node.leaves
    return found


def walk(
    roots: Iterable[Node], follow: Callable[[Node], Iterable[Node]] = lambda node: node.args
) -> list[Node]:
    """Every node that `follow` leads to from `roots`, each once and after those that it leads to."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(list(follow(node))))
    return order


def rewrite(
    roots: Iterable[Node], change: Callable[[Node], Node], known: Mapping[Node, Node] | None = None
) -> tuple[Node, ...]:
    """Rebuilds `roots` from the leaves up. `change` sees each node over its new arguments.

    Nodes in `known` are replaced as they stand, and not looked into.
    """
    roots = tuple(roots)
    new = dict(known or {})
    for node in walk(roots, lambda node: () if node in new else node.args):
        if node not in new:
            args = tuple(new[arg] for arg in node.args)
            new[node] = change(node if args == node.args else Node(node.op, args, node.attr))
    return tuple(new[root] for root in roots)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    return rewrite(roots, lambda node: node, replacements)
