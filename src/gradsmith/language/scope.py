"""The state of one trace: which values belong to it, how large it has grown, and its noise."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from gradsmith.compiler.formula import SIZE_LIMIT, Noise, too_large
from gradsmith.compiler.graph import Node, leaf
from gradsmith.errors import GradsmithError


class Misuse(GradsmithError):
    """Something that the language lacks. The tracer adds the op's name and the place."""

    def __init__(self, mistake: str, fix: str):
        super().__init__(mistake, fix)
        self.mistake = mistake
        self.fix = fix

    def __str__(self) -> str:
        return f"This code {self.mistake}.\n{self.fix}"


class Scope:
    def __init__(
        self, name: str, inputs: Sequence[Node], rule_of: object = None, noise: Sequence[Noise] = ()
    ):
        self.name = name
        self.inputs = frozenset(inputs)
        # While a rule is traced: its op's function, and that function's draws, which the rule replays.
        self.rule_of = rule_of
        self.noise = list(noise)
        self._drawn: Counter[str] = Counter()
        self._size = 0

    def grow(self, operations: int) -> None:
        self._size += operations
        if self._size > SIZE_LIMIT:
            raise too_large(self.name)

    def draw(self, like: frozenset[Node], name: str = "noise") -> Node:
        """Draws are counted by name, so a rule can replay those of `normal` without those of `uniform`."""
        leaves = [one.leaf for one in self.noise if one.leaf.attr == name]
        self._drawn[name] += 1
        if self._drawn[name] <= len(leaves):
            return leaves[self._drawn[name] - 1]
        self.noise.append(Noise(leaf(name), like))
        return self.noise[-1].leaf

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Draws start again from the first."""
        resume, self._drawn = self._drawn, Counter()
        try:
            yield
        finally:
            self._drawn = resume


CURRENT: ContextVar[Scope | None] = ContextVar("gradsmith scope", default=None)


def current() -> Scope:
    scope = CURRENT.get()
    if scope is None:
        raise Misuse(
            "uses gradsmith's maths or a traced value outside an op",
            "Put it in a function decorated with `@gs.op`, and call that with your tensors.",
        )
    return scope
