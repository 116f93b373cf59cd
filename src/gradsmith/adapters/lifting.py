"""The records that `gs.lift` and a `Lifter` exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from gradsmith.compiler.graph import Node, leaf

SCALAR_FIX = "Use it only with operators and the framework's functions, or lift a function that supplies it."
_ELEMENTWISE = "An op sees one element at a time. Do that part outside, and pass its result as another input."


class Inexpressible(Exception):
    """The error for an `action` of the subject, such as "sums over elements", that an op cannot take."""

    def __init__(self, action: str, fix: str | None = None, frame: FrameType | None = None):
        super().__init__(action)
        self.action = action
        self.fix = fix or _ELEMENTWISE
        # Innermost first: each caller's module, file and line.
        self.stack: list[tuple[str, str, int]] = []
        while frame is not None:
            self.stack.append(
                (str(frame.f_globals.get("__name__")), frame.f_code.co_filename, frame.f_lineno)
            )
            frame = frame.f_back


@dataclass
class Branches:
    """One way through the subject's branches on its scalars."""

    # For each tensor that the subject is given.
    leaves: Sequence[Node]
    # Those that are one number, and so may decide a branch.
    scalars: frozenset[Node]
    dy: Node
    # The globals of the subject's own code.
    modules: Sequence[dict[str, Any]]
    # The answers to its first branches. Later ones go as the example does.
    forced: Sequence[bool] = ()
    taken: list[tuple[Node, bool]] = field(default_factory=list)
    noise: list[Node] = field(default_factory=list)

    def branch(self, condition: Node, actual: bool) -> bool:
        answer = self.forced[len(self.taken)] if len(self.taken) < len(self.forced) else actual
        self.taken.append((condition, answer))
        return answer

    def draw(self) -> Node:
        self.noise.append(leaf("noise"))
        return self.noise[-1]


class BranchTrace(NamedTuple):
    """The formulas of a subject's value and gradients along some of its branches."""

    value: Node
    # By position. A tensor that gets no gradient is absent.
    gradients: dict[int, Node]
    # The positions of the tensors that forward overwrites.
    changed: list[int]
    # The shape that an input is given before it is broadcast.
    shapes: dict[Node, tuple[int, ...]]
    # What was taken on trust, and is the likely cause if the result turns out to differ.
    doubts: list[Inexpressible]
