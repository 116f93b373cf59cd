"""The tracing of code along every branch that its scalars can take, joined into one set of formulas."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradsmith.adapters import axes
from gradsmith.adapters.lifting import SCALAR_FIX, Branches, BranchTrace, Inexpressible
from gradsmith.compiler.formula import reduces
from gradsmith.compiler.graph import Node, const, rewrite, where
from gradsmith.compiler.simplify import simplify
from gradsmith.tools.check import source
from gradsmith.tools.check.runs import Failure, ProbeRun
from gradsmith.tools.lift import staging

_MOST_PATHS = 32


class Traced(NamedTuple):
    """The formulas of a whole subject."""

    # The leaf of each of the op's parameters, by its name.
    leaves: dict[str, Node]
    dys: tuple[Node, ...]
    values: tuple[Node, ...]
    # By leaf: that of an input, or the `dy` of one of the `stages`.
    gradients: dict[Node, Node]
    stages: list[staging.StageOp]
    # The shapes that inputs are given before they broadcast, for those that are reshaped.
    shapes: dict[str, axes.Shape]
    # What else the trace has shown. Its formulas are those from before the stages were split off.
    notes: BranchTrace

    @property
    def formulas(self) -> list[Node]:
        inner = (node for stage in self.stages for node in stage.gradients.values())
        return [*self.values, *self.gradients.values(), *inner]

    @property
    def reduces(self) -> bool:
        return reduces(self.formulas)


def explore(run: Callable[[Branches], BranchTrace], way: Branches) -> Traced:
    """The formulas of all branches. `run` traces the code once, along the branches that it is given."""
    trace = _Explorer(run, way).settled()
    by_leaf = {way.leaves[position]: node for position, node in trace.gradients.items()}
    gradients, stages = staging.split(trace, by_leaf, way)
    roots = (*trace.values, *gradients.values())
    if not reduces(roots):
        # Only a reduction cares which axes a value has.
        roots = rewrite(roots, lambda node: node.args[0] if node.op == "spread" else node)
    roots, count = simplify(roots, keep_leaves=False), len(trace.values)
    return Traced(
        {node.attr: node for node in way.leaves},
        tuple(way.dys),
        roots[:count],
        dict(zip(gradients, roots[count:], strict=True)),
        stages,
        {node.attr: shape for node, shape in way.shapes.items()},
        trace,
    )


@contextmanager
def refusing_python_noise() -> Iterator[None]:
    """A block in which a draw from `random` or `np.random` is refused. A trace would keep that one number."""
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    yield
    if pickle.dumps((random.getstate(), np.random.get_state())) != before:
        raise Inexpressible(
            "draws from `random` or `np.random`", "Draw with torch, or outside and pass that as an input."
        )


def place_of(error: Inexpressible) -> str:
    """The innermost line of the traced code that the error passed, in brackets."""
    # Frames beyond this file's belong to whoever called the tool.
    inside = error.stack[: next((i for i, one in enumerate(error.stack) if one[0] == __name__), 0)]
    lines = [source.SourceLine(file, line) for module, file, line in inside if source.is_users_module(module)]
    return f" ({lines[0]})" if lines else ""


class _Explorer:
    """A depth-first search of the branches, which traces once for each way through."""

    def __init__(self, run: Callable[[Branches], BranchTrace], way: Branches):
        self._run, self._way = run, way
        self._paths = 0

    def settled(self) -> BranchTrace:
        """The joined trace. The search starts again whenever it learns that an input is reshaped."""
        while True:
            self._paths, known = 0, dict(self._way.shapes)
            try:
                trace = self._explored(())
            except Inexpressible:
                if self._way.shapes == known:
                    raise
            if self._way.shapes == known:
                assert trace is not None
                return trace

    def _explored(self, forced: tuple[bool, ...]) -> BranchTrace | None:
        """The formulas for all the paths that start with `forced`, or None if they all raise."""
        self._paths += 1
        if self._paths > _MOST_PATHS:
            raise Inexpressible(
                "loops or branches on its scalars too often", "Lift a function that supplies them."
            )
        way = replace(self._way, forced=forced, taken=[])
        trace = None
        try:
            trace = self._run(way)
        except Inexpressible:
            raise
        except Exception as error:
            # The subject's own check of an argument's range leaves nothing to lift on that side.
            is_a_check = forced and isinstance(error, ValueError | AssertionError | NotImplementedError)
            if way.is_literal or not is_a_check:
                raise _failure(error, way) from error
        for depth in reversed(range(len(forced), len(way.taken))):
            condition, answer = way.taken[depth]
            other = self._explored((*(earlier for _, earlier in way.taken[:depth]), not answer))
            if trace is not None and other is not None:
                trace = _joined(condition, trace, other) if answer else _joined(condition, other, trace)
            trace = trace or other
        return trace


def _failure(error: Exception, way: Branches) -> Inexpressible:
    summary, line = Failure(error, ProbeRun()).summary, source.raising(error)
    said = f"{summary}, at {line}" if line else summary
    if way.forced:
        names = " and ".join(sorted(f"`{one.attr}`" for one in way.taken[len(way.forced) - 1][0].leaves))
        return Inexpressible(f"fails for other values of {names} ({said})", SCALAR_FIX)
    if way.scalars and not way.is_literal:
        return Inexpressible(f"needs a scalar as a Python number ({said})", SCALAR_FIX)
    return Inexpressible(f"fails while it is traced ({said})")


def _joined(condition: Node, chosen: BranchTrace, otherwise: BranchTrace) -> BranchTrace:
    if len(chosen.values) != len(otherwise.values):
        raise Inexpressible("lets a scalar decide how many results it has", SCALAR_FIX)
    zero = const(0.0)
    gradients = {
        slot: where(condition, chosen.gradients.get(slot, zero), otherwise.gradients.get(slot, zero))
        for slot in {**chosen.gradients, **otherwise.gradients}
    }
    cuts = [
        cut._replace(arriving=where(is_taken, cut.arriving, 0))
        for trace, is_taken in ((chosen, condition), (otherwise, ~condition))
        for cut in trace.cuts
    ]
    return BranchTrace(
        tuple(where(condition, a, b) for a, b in zip(chosen.values, otherwise.values, strict=True)),
        gradients,
        cuts,
        chosen.changed + otherwise.changed,
        chosen.doubts + otherwise.doubts,
        chosen.unseen + otherwise.unseen,
        chosen.ties + otherwise.ties,
        chosen.numbers + otherwise.numbers,
        max(chosen.operators, otherwise.operators),
    )
