"""A backward as data: what it may rely on, and the stages that it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple, TypeVar

from gradsmith.compiler.graph import Graph, Node

T = TypeVar("T")


class Usage(NamedTuple):
    """The facts about one call that backward may rely on, as positions among a graph's inputs."""

    wanted: frozenset[int]  # these need a gradient
    scalar: frozenset[int] = frozenset()  # these have no axes
    full: frozenset[int] = frozenset()  # these have the result's shape
    unused: frozenset[int] = frozenset()  # among the outputs: these have no `dy`


class Sum(NamedTuple):
    """Where an output of a stage goes: summed to the shape of the inputs at `like`, and added to `leaf`."""

    leaf: Node
    like: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """One graph of a backward. Unless it is a scan, its first input is a gradient that gives it its shape."""

    graph: Graph
    sums: tuple[Sum, ...]


@dataclass(frozen=True, eq=False)
class Backward:
    """The gradient of a graph, as stages that run in order."""

    dys: tuple[Node, ...]  # a leaf for each output of the forward graph. No stage reads an unused one's
    stages: tuple[Stage, ...]
    gradients: tuple[Node | None, ...]  # for each input of the forward graph, the leaf that its sums fill

    def reads(self, node: Node) -> bool:
        return any(node in stage.graph.inputs for stage in self.stages)

    def positions_read(self, forward: Graph) -> tuple[int, ...]:
        return tuple(position for position, node in enumerate(forward.inputs) if self.reads(node))

    def finished_by(self, node: Node) -> int | None:
        """The input whose whole gradient this one sum is, if any. A kernel can round that at once."""
        writers = sum(one.leaf is node for stage in self.stages for one in stage.sums)
        return self.gradients.index(node) if writers == 1 and node in self.gradients else None

    def run(
        self, known: Mapping[Node, T], run_stage: Callable[[Stage, list[T]], Sequence[T]]
    ) -> list[T | None]:
        """The gradients, given a tensor for every leaf read and a function that returns a stage's sums."""
        known = dict(known)
        for stage in self.stages:
            results = run_stage(stage, [known[node] for node in stage.graph.inputs])
            for (node, _), result in zip(stage.sums, results, strict=True):
                known[node] = add(known[node], result) if node in known else result
        return [None if node is None else known[node] for node in self.gradients]
