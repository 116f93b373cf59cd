"""Gradients that exist only under a condition.

Multiplying a zero gradient by an infinite slope gives NaN. So the gradient for a branch is not zeroed where
the branch is chosen. It carries the condition with it down the chain rule, and is zeroed last.

Some frameworks hand over zeros as the `dy` of a result that nobody used. So where an op has several results,
a gradient also carries the condition that its `dy` is not zero. Elsewhere only a NaN is zeroed: the rest is
zero already, and still has a derivative by `dy`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from gradsmith.compiler.graph import Node, apply, where


@dataclass(frozen=True, eq=False)
class Gate:
    """The condition under which a gradient exists. It is open where `outer` is, and `condition` holds."""

    outer: Gate | None
    condition: Node
    is_open: Node


def gate(outer: Gate | None, condition: Node) -> Gate:
    return Gate(outer, condition, condition if outer is None else outer.is_open & condition)


class Gated(NamedTuple):
    """A gradient that is `value` where `gate` is open or absent, and zero elsewhere."""

    value: Node
    gate: Gate | None = None
    alive: Node | None = None  # where the `dy` that it comes from is not zero, if that may mean unused

    def settled(self) -> Gated:
        """The same gradient with `alive` applied: a NaN that comes from an unused result becomes zero."""
        if self.alive is None or self.value.op == "leaf":
            return Gated(self.value, self.gate)
        return Gated(where(self.alive | apply("eq", self.value, self.value), self.value, 0), self.gate)

    def closed(self) -> Node:
        """The gradient as a plain node, which is zero where the gate is shut."""
        value = self.settled().value
        return value if self.gate is None else where(self.gate.is_open, value, 0)


def total(gradients: Iterable[Gated]) -> Gated:
    """The sum of gated gradients. Its gate is open wherever that of any term is."""
    by_alive: dict[Node | None, list[Gated]] = {}
    for gradient in gradients:
        by_alive.setdefault(gradient.alive, []).append(gradient)
    totals = [_total(terms)._replace(alive=alive) for alive, terms in by_alive.items()]
    if len(totals) == 1:
        return totals[0]
    alive = None if None in by_alive else reduce(or_, filter(None, by_alive))
    return _total([one.settled() for one in totals])._replace(alive=alive)


def _total(gradients: list[Gated]) -> Gated:
    by_gate: dict[Gate | None, Node] = {}
    # The two branches of a `where` share a key, and rejoin as one `where` with no addition.
    branches: dict[tuple[Gate | None, Node, bool], Gate] = {}
    pending = gradients[::-1]
    while pending:
        value, through, _ = pending.pop()
        if through in by_gate:
            by_gate[through] = by_gate[through] + value
            continue
        if through is not None:
            negated = through.condition.op == "not"
            test = through.condition.args[0] if negated else through.condition
            other = branches.pop((through.outer, test, not negated), None)
            if other is not None:
                pending.append(Gated(where(through.condition, value, by_gate.pop(other)), through.outer))
                continue
            branches[through.outer, test, negated] = through
        by_gate[through] = value
    return reduce(_add, (Gated(value, through) for through, value in by_gate.items()))


def _add(a: Gated, b: Gated) -> Gated:
    either = None if a.gate is None or b.gate is None else gate(None, a.gate.is_open | b.gate.is_open)
    return Gated(a.closed() + b.closed(), either)
