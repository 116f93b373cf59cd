"""Gradients that exist only under a condition.

Multiplying a zero gradient by an infinite slope gives NaN. So the gradient for a branch is not zeroed where
the branch is chosen. It carries the condition with it down the chain rule, and is zeroed last.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from gradsmith.compiler.graph import Node, where


@dataclass(frozen=True, eq=False)
class Gate:
    """Open where `outer` is open and `condition` holds."""

    outer: Gate | None
    condition: Node
    is_open: Node


def gate(outer: Gate | None, condition: Node) -> Gate:
    return Gate(outer, condition, condition if outer is None else outer.is_open & condition)


class Gated(NamedTuple):
    """A gradient that is `value` where `gate` is open or absent, and zero elsewhere."""

    value: Node
    gate: Gate | None = None

    def closed(self) -> Node:
        return self.value if self.gate is None else where(self.gate.is_open, self.value, 0)


def total(gradients: Iterable[Gated]) -> Gated:
    """The sum, gated by where any term is."""
    by_gate: dict[Gate | None, Node] = {}
    # The two branches of a `where` share a key, and rejoin as one `where` with no addition.
    branches: dict[tuple[Gate | None, Node, bool], Gate] = {}
    pending = list(gradients)[::-1]
    while pending:
        value, through = pending.pop()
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
