"""The state of one trace: which values belong to it, how large it has grown, and its noise."""

from collections.abc import Sequence
from contextvars import ContextVar

from gradsmith.compiler.formula import SIZE_LIMIT, Noise, Origin, too_large
from gradsmith.compiler.graph import Node, leaf
from gradsmith.errors import GradsmithError


class Misuse(GradsmithError):
    """The error for code that the language cannot express. The tracer adds the op's name and the place."""

    def __init__(self, mistake: str, fix: str):
        super().__init__(mistake, fix)
        self.mistake = mistake
        self.fix = fix

    def __str__(self) -> str:
        return f"This code {self.mistake}.\n{self.fix}"


class Scope:
    """One trace in progress, of an op or of a rule."""

    def __init__(self, name: str, inputs: Sequence[Node]):
        self.name = name
        self.inputs = frozenset(inputs)
        self.noise: list[Noise] = []
        self._size = 0

    def grow(self, operations: int) -> None:
        self._size += operations
        if self._size > SIZE_LIMIT:
            raise too_large(self.name)

    def draw(self, like: frozenset[Node], name: str = "noise", origins: tuple[Origin, ...] = ()) -> Node:
        self.noise.append(Noise(leaf(name), like, origins))
        return self.noise[-1].leaf


CURRENT: ContextVar[Scope | None] = ContextVar("gradsmith scope", default=None)


def current() -> Scope:
    scope = CURRENT.get()
    if scope is None:
        raise Misuse(
            "uses gradsmith's maths or a traced value outside an op",
            "Put it in a function decorated with `@gs.op`, and call that with your tensors.",
        )
    return scope
