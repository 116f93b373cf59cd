"""An op as frameworks run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from gradsmith.compiler import reductions
from gradsmith.compiler.differentiate import nonlinear_rule
from gradsmith.compiler.extents import Extent, joined
from gradsmith.compiler.formula import Formula, complete
from gradsmith.compiler.graph import Graph, Scan, leaf
from gradsmith.compiler.memo import OnePerClass

T = TypeVar("T")


class Timing(NamedTuple):
    """The settings that make a program a scan."""

    states: tuple[int, ...]  # their positions among the inputs
    axis: int  # as the caller gave it
    returns_states: bool


@dataclass(frozen=True, eq=False)
class Program:
    """A traced op, ready for a framework to run.

    The graph's inputs are the op's `arity` inputs, then its float options, any `Scan.clock`, and its noise.
    A program with reductions, and a scan, can run only once they have been fitted to a call's shapes.
    """

    graph: Graph
    arity: int
    # For each draw, the positions of the earlier inputs whose shapes broadcast to its own.
    noise: tuple[tuple[int, ...], ...]
    is_tuple: bool = False  # whether the caller gets its results as one
    widens: bool = False  # whether they stay in the compute dtype
    timing: Timing | None = None
    _fitted: dict[object, "Program"] = field(default_factory=dict, init=False, repr=False)
    # What each framework remembers of its calls. A scan shares its step's graph, so the graph cannot hold
    # that.
    caches: OnePerClass = field(default_factory=OnePerClass, init=False, repr=False)

    @staticmethod
    def of(formula: Formula, *, widens: bool = False, timing: Timing | None = None) -> "Program":
        results, noise = complete(formula)
        inputs = (*formula.inputs, *formula.options, *(draw.leaf for draw in noise))
        position = {node: index for index, node in enumerate(inputs)}
        shapes = tuple(tuple(sorted(position[node] for node in draw.like)) for draw in noise)
        graph = Graph(formula.name, inputs, results)
        return Program(graph, len(formula.inputs), shapes, formula.is_tuple, widens, timing)

    @property
    def reduces(self) -> bool:
        return reductions.has_reductions(self.graph)

    def with_extents(self, extents: Sequence[Extent]) -> "Program":
        """This program, with its reductions fitted to operands of these extents."""
        key = tuple(self.with_noise(extents, joined))
        return self._fitted.get(key) or self._fitted.setdefault(
            key, replace(self, graph=reductions.fitted(self.graph, key))
        )

    def with_time_axis(self, axis: int) -> "Program":
        """This program, with a graph that scans along the negative `axis`."""
        return self._fitted.get(axis) or self._fitted.setdefault(axis, self._scanning(axis))

    def _scanning(self, axis: int) -> "Program":
        assert self.timing is not None
        step, (states, _, returns_states) = self.graph, self.timing
        count, first_draw = len(step.outputs) - len(states), len(step.inputs) - len(self.noise)
        everything = tuple(range(self.arity))
        # A state has the whole shape of a step, whatever its first value had.
        noise = [like if set(states).isdisjoint(like) else everything for like in self.noise]
        # Each step draws its own noise, and a rule sees each step's own sum, even for a shared input.
        # Both then need the length of time, which the clock gives them.
        has_clock = any(like != everything for like in noise) or nonlinear_rule(step, frozenset(everything))
        clock = leaf("clock") if has_clock else None
        if clock:
            noise = [(first_draw, *(at + (at >= first_draw) for at in like)) for like in noise]
        scan = Scan(
            step.name,
            (*step.inputs[:first_draw], *filter(None, [clock]), *step.inputs[first_draw:]),
            step.outputs if returns_states else step.outputs[:count],
            axis=axis,
            states=tuple(step.inputs[position] for position in states),
            nexts=step.outputs[count:],
            finals=tuple(range(len(states) * returns_states)),
            clock=clock,
        )
        return replace(self, graph=scan, noise=tuple(noise), is_tuple=len(scan.outputs) > 1)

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
