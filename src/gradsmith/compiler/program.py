"""An op as frameworks run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gradsmith.compiler.formula import Formula, complete
from gradsmith.compiler.graph import Graph

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Program:
    """The graph's inputs are the op's `arity` inputs, then its float options, then its noise."""

    graph: Graph
    arity: int
    # For each draw, the positions of the earlier inputs whose shapes broadcast to its own.
    noise: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(formula: Formula) -> "Program":
        result, noise = complete(formula)
        inputs = (*formula.inputs, *formula.options, *(draw.leaf for draw in noise))
        position = {node: index for index, node in enumerate(inputs)}
        shapes = tuple(tuple(sorted(position[node] for node in draw.like)) for draw in noise)
        return Program(Graph(formula.name, inputs, (result,)), len(formula.inputs), shapes)

    @property
    def name(self) -> str:
        return self.graph.name

    def with_noise(self, shapes: Sequence[T], broadcast: Callable[[list[T]], T]) -> list[T]:
        """The shapes of the inputs and options, followed by those of the draws."""
        found = list(shapes)
        for like in self.noise:
            found.append(broadcast([found[position] for position in like]))
        return found

    def label(self, position: int) -> str:
        """The name of an input, option or draw."""
        return str(self.graph.inputs[position].attr)
