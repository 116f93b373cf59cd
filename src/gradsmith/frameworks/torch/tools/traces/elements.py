"""What the tracer knows of one tensor, and how that changes when tensors are combined or reduced.

`adapters/axes.py` defines an outline.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradsmith.adapters import axes
from gradsmith.adapters.axes import Shape
from gradsmith.adapters.lifting import Inexpressible
from gradsmith.compiler.formula import Rule
from gradsmith.compiler.graph import Node, Runs, const, leaf


class Element(NamedTuple):
    """The formula of one element of a tensor."""

    node: Node
    # None where the order of the elements does not matter: for a constant, or for noise.
    outline: Shape | None = None
    # For `x[mask]`: the mask.
    mask: Node | None = None
    # For a gradient that has been summed: what each element of the result adds to it. A rule returns that,
    # and gradsmith sums it to whatever shape the input has.
    share: Node | None = None
    # The last reshape or reduction, as the error to raise if the tensor then fits nowhere.
    cause: Inexpressible | None = None


def error(action: str, fix: str | None = None) -> Inexpressible:
    return Inexpressible(action, fix, sys._getframe())


def is_linear(formula: Node, leaves: Sequence[Node]) -> bool:
    return Rule(tuple(leaves), (), (formula,)).linear[0]


class Outlines:
    """The outlines that one trace has met, and the rules that give the outline of a new tensor."""

    def __init__(self, from_the_end: bool) -> None:
        self._from_the_end = from_the_end
        self._of_leaves: dict[Node, Shape] = {}
        # Each outline so far, with the first formula that had it.
        self._seen: dict[Shape, Node] = {}
        # How forward named the axes of each reduction, so that backward's sums mean the same at any rank.
        self._spellings: dict[tuple[Shape, Shape], Runs] = {}
        # The leaves that stand for gradients.
        self.gradients: set[Node] = set()
        # The outline of the results. It is known once backward begins.
        self.whole: Shape | None = None

    def leaf(self, node: Node, outline: Shape) -> None:
        self._of_leaves[node] = outline
        self.note(node, outline)

    def note(self, node: Node, outline: Shape) -> None:
        """Records a formula that has this outline, so that a later tensor can be repeated to it."""
        self._seen.setdefault(outline, node)

    def of(self, node: Node) -> Shape:
        """The outline of the node's leaves, broadcast together."""
        return axes.joined(self._of_leaves.get(one, ()) for one in node.leaves)

    def combined(self, node: Node, operands: Sequence[tuple[Element, Shape]], shape: Shape) -> Element:
        """The element `node` of a tensor of `shape`, to which operands of their own shapes are broadcast."""
        placed = [(one.outline, size) for one, size in operands if one.outline is not None]
        cause = next((one.cause for one, _ in reversed(operands) if one.cause), None)
        if not placed or not math.prod(shape):
            return Element(node, cause=cause)
        least = axes.joined(outline for outline, _ in placed)
        for outline in (least, *sorted(self._seen, key=lambda seen: seen != shape)):
            is_large_enough = axes.is_same(axes.joined([least, outline]), outline)
            fits = (axes.spans(outline, small) == axes.spans(shape, size) for small, size in placed)
            if math.prod(outline) == math.prod(shape) and is_large_enough and all(fits):
                if outline is not least:
                    node = self._repeated(node, outline)
                self.note(node, outline)
                is_in_place = axes.is_same(shape, outline) and axes.is_same(shape, self.of(node))
                return Element(node, outline, cause=None if is_in_place else cause)
        raise cause or error(f"repeats a tensor to the shape {shape}, which its inputs do not have")

    def _repeated(self, node: Node, outline: Shape) -> Node:
        like = self._seen[outline]
        return node if node.is_condition or like.is_condition else Node("spread", (node, like))

    def share(self, build: Callable[..., Node], operands: Sequence[Element], result: Element) -> Node | None:
        """The result's share, if it is linear in the operands that have one. `build` takes their nodes."""
        carrying = [one for one in operands if not self.gradients.isdisjoint(one.node.leaves)]
        for one in carrying:
            if one.share is None or not axes.is_same(one.outline or (), result.outline or ()):
                return None
        stand_ins = {one: leaf("share") for one in carrying}
        trial = build(*(stand_ins.get(one, one.node) for one in operands)) if carrying else None
        if trial is None or not is_linear(trial, list(stand_ins.values())):
            return None
        return build(*(one.share or one.node for one in operands))

    def summand(self, value: Element) -> Node | None:
        """What each element of the result adds to a gradient, or None if that is not known."""
        # Behind a step such as `round`, a gradient is zeros that no longer read `dy`.
        if self.whole is None or (
            self.gradients.isdisjoint(value.node.leaves) and not is_linear(value.node, [])
        ):
            return None
        return value.share or (value.node if axes.is_same(value.outline or (), self.whole) else None)

    def reduction(self, name: str, value: Element, shape: Shape, dims: Sequence[int] | None) -> "Reduction":
        """The reduction of a tensor of `shape` over torch's `dims`, or over all of them."""
        if value.outline is None or not math.prod(shape):
            raise error(f"counts elements, or reduces noise by itself (`{name}`)")
        outline, rank = value.outline, len(shape)
        chosen = {dim % max(rank, 1) for dim in dims or range(rank)}
        left = axes.reduced(outline, shape, tuple(1 if i in chosen else n for i, n in enumerate(shape)))
        found = () if left is None else axes.differing(outline, left)
        if left is None or (len(found) > 1 and any(left[axis] > 1 for axis in found)):
            raise error(f"reduces (`{name}`) over neither whole axes nor runs of neighbours along one axis")
        full = axes.joined([self.of(value.node), outline])
        if found and left[found[0]] > 1:
            runs = Runs(found, full[found[0]] // left[found[0]])
        elif self.whole is not None and (outline, left) in self._spellings:
            runs = self._spellings[outline, left]
        elif not dims or (rank < len(outline) and len(chosen) == rank and len(found) > 1):
            runs = Runs(None)
        else:
            named = tuple(dim % rank - rank if self._from_the_end else dim for dim in dims) if rank else ()
            runs = Runs(named if shape == outline == tuple(outline[-len(full) :]) and rank else found)
        self._spellings.setdefault((outline, left), runs)
        repeats = math.prod(full[axis] // outline[axis] for axis in found)
        return Reduction(value.node, runs, left, math.prod(outline) // math.prod(left), repeats)

    def gradient(self, value: Element, source: Node, dy: Node) -> Node:
        """An input's gradient as a rule returns it: for each element of the result."""
        assert self.whole is not None
        broadcast = axes.differing(self.whole, self._of_leaves[source])
        if value.share is not None or not broadcast or (value.node.op == "const" and not value.node.attr):
            return value.share or value.node
        # The sum has been taken, and something nonlinear done with it. Each element gets an equal part.
        runs = Runs(broadcast if math.prod(self._of_leaves[source]) > 1 else None)
        return Node("spread", (value.node / Node("sum", (const(1.0), dy), runs), dy))


class Reduction(NamedTuple):
    """The elements that one of torch's reductions combines, in our terms."""

    operand: Node
    runs: Runs
    outline: Shape  # of the result
    length: int  # how many elements make a run, as torch counts them
    repeats: int  # how often the op holds each of them, if they are themselves statistics of groups

    def over(self, op: str, x: Node) -> Node:
        if self.runs.axes == ():
            return x
        node = Node(op, (x, self.operand), self.runs)
        return node / self.repeats if op == "sum" and self.repeats > 1 else node

    @property
    def counted(self) -> Node:
        return self.over("sum", const(1.0))
