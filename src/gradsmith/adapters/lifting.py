"""The records that `gs.lift` and a `Lifter` exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from gradsmith.adapters.axes import Shape
from gradsmith.compiler.graph import Node, leaf
from gradsmith.compiler.simplify import simplify

SCALAR_FIX = "Use it only with operators and the framework's functions, or lift a function that supplies it."
_OUTSIDE = "Do that part outside the op, and pass its result as another input."
# Each comparison that is the opposite of another, for numbers other than NaN.
_OPPOSITES = {"le": "gt", "ge": "lt", "ne": "eq"}


class Inexpressible(Exception):
    """The error for an `action` of the subject, such as "uses `sort`", that an op cannot take."""

    def __init__(self, action: str, fix: str | None = None, frame: FrameType | None = None):
        super().__init__(action)
        self.action = action
        self.fix = fix or _OUTSIDE
        # Innermost first: each caller's module, file and line.
        self.stack: list[tuple[str, str, int]] = []
        while frame is not None:
            self.stack.append(
                (str(frame.f_globals.get("__name__")), frame.f_code.co_filename, frame.f_lineno)
            )
            frame = frame.f_back


@dataclass
class Branches:
    """The settings of one trace: a way through the subject's `if`s on scalars, and how to read the code."""

    # A leaf for each tensor that the subject is given.
    leaves: Sequence[Node]
    # Those that are one number, and so may decide a branch.
    scalars: frozenset[Node]
    # Those that the caller can reshape, to line them up with other axes.
    movable: frozenset[Node]
    # The globals of the subject's own code.
    modules: Sequence[dict[str, Any]] = ()
    # Whether an int that equals the length of a reduction is taken to be that length.
    counts: bool = False
    # Whether a reduction's axes are counted from the last, however the code has named them.
    from_the_end: bool = False
    # Whether the formulas are to replace the code for these shapes and dtypes alone, as in `gs.fuse`. The
    # code may then do nothing that they do not.
    is_literal: bool = False
    # The tracer adds to these two, and all ways share them: a leaf for each result's gradient, and the
    # shape in which a movable leaf is used. A trace during which `shapes` changes is void.
    dys: list[Node] = field(default_factory=list)
    shapes: dict[Node, Shape] = field(default_factory=dict)
    # The answers to its first branches. Later ones go as the example does.
    forced: Sequence[bool] = ()
    taken: list[tuple[Node, bool]] = field(default_factory=list)

    def branch(self, condition: Node, actual: bool) -> bool:
        """The answer to a condition. One that has been asked before gets the same answer again."""
        for earlier, answer in self.taken:
            (first, is_opposite), (second, was_opposite) = _positive(condition), _positive(earlier)
            if len(set(simplify([first, second]))) == 1:
                return answer == (is_opposite == was_opposite)
        answer = self.forced[len(self.taken)] if len(self.taken) < len(self.forced) else actual
        self.taken.append((condition, answer))
        return answer

    def draw(self) -> Node:
        return leaf("noise")


def _positive(condition: Node) -> tuple[Node, bool]:
    if condition.op in _OPPOSITES:
        return Node(_OPPOSITES[condition.op], condition.args), True
    return (condition.args[0], True) if condition.op == "not" else (condition, False)


class Cut(NamedTuple):
    """A rule inside the subject that is not linear in its `dy`, and so must see it summed to its shape."""

    dy: Node
    # What each element of the subject's result adds to that `dy`.
    arriving: Node
    # A leaf for each gradient that the rule returns, and its formula in `dy`.
    answers: dict[Node, Node]
    # The subject's leaves that the rule's own value is known to depend on.
    leaves: frozenset[Node]


class BranchTrace(NamedTuple):
    """The formulas of a subject's values and gradients along some of its branches."""

    values: tuple[Node, ...]
    # By position. A tensor that gets no gradient is absent.
    gradients: dict[int, Node]
    # In the order in which backward meets them.
    cuts: list[Cut]
    # The positions of the tensors that forward or backward overwrites.
    changed: list[int]
    # What was taken on trust, and is the likely cause if the result turns out to differ.
    doubts: list[Inexpressible]
    # Where the code has taken values out of a tensor in a way that the formulas do not follow.
    unseen: list[Inexpressible]
    # Where a gradient goes to one of several equal extremes. The formulas share it among them.
    ties: list[Inexpressible]
    # Each Python number that the code computes with, and the error to raise if it follows a tensor's size.
    numbers: list[tuple[float, Inexpressible]]
    # How many of the framework's operators forward runs, views apart.
    operators: int
