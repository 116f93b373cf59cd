"""The tracing of a subject along every branch that its scalars can take, joined into one set of formulas."""

import inspect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.adapters import LIFTER
from gradsmith.adapters.lifting import SCALAR_FIX, Branches, BranchTrace, Inexpressible
from gradsmith.adapters.undo import Undo
from gradsmith.compiler.graph import Node, const, leaf, where
from gradsmith.compiler.simplify import simplify
from gradsmith.tools.check import source
from gradsmith.tools.check.runs import Failure, Probe, ProbeRun, weights
from gradsmith.tools.check.subject import SlotRef, Subject
from gradsmith.tools.lift import parameters
from gradsmith.tools.lift.parameters import OpParameter

_MOST_PATHS = 32


class Traced(NamedTuple):
    """The formulas of a whole subject, by the names of the op's parameters."""

    leaves: dict[str, Node]
    dy: Node
    value: Node
    gradients: dict[str, Node]
    # For state that the module reshapes before it broadcasts.
    shapes: dict[str, tuple[int, ...]]
    doubts: list[Inexpressible]


def trace(original: Subject, listed: list[OpParameter]) -> Traced:
    run = original.run(original.example, weights)
    _check_results(original, run)
    rules = [*run.seen.rules, original.opened.forward]
    errors = []
    # A number may later be given as a tensor that is learned, so it gets its gradient if the code has one.
    for differentiated in (True, False):
        try:
            subject, given = parameters.as_tensors(original, listed, "float64", differentiated)
            return _Explorer(subject, given, rules).traced()
        except Inexpressible as error:
            errors.append(error)
    raise errors[-1]


def _check_results(subject: Subject, run: ProbeRun) -> None:
    if len(run.shapes) > 1:
        raise Inexpressible(f"returns {len(run.shapes)} tensors", "Lift a function for each of them.")
    if not run.live.any() and "float" not in run.dtypes[0]:
        raise Inexpressible(f"returns {run.dtypes[0]}", "An op returns floats, so cast the result.")
    with Undo() as undo:
        tensors = subject.tensors(subject.example, undo)
        results = []
        for _ in range(3):
            subject.adapter.seed(0)
            fresh = [
                one if slot.is_state else subject.adapter.snapshot(one)
                for one, slot in zip(tensors, subject.slots, strict=True)
            ]
            results.append(subject.adapter.array(subject.call(fresh)[0]))
    if not all(np.array_equal(results[0], other, equal_nan=True) for other in results[1:]):
        raise Inexpressible(
            "gives another result each time, from state that it keeps or a generator of its own",
            "Lift the part that has no state, and pass the state as an input.",
        )


class _Explorer:
    """A depth-first search of a subject's branches, which traces it once for each way through."""

    def __init__(self, subject: Subject, listed: list[OpParameter], functions: Sequence[object]):
        self.subject, self._lifter = subject, LIFTER.of(subject.framework)
        named = {one.value.slot: one.name for one in listed if isinstance(one.value, SlotRef)}
        self.leaves = [leaf(named[position]) for position in range(len(subject.slots))]
        self.dy = leaf("dy")
        self.scalars = frozenset(
            node
            for position, (node, slot) in enumerate(zip(self.leaves, subject.slots, strict=True))
            if slot.example.size == 1 and position != subject.data
        )
        unwrapped = [inspect.unwrap(one) for one in functions if callable(one)]
        found = [getattr(one, "__globals__", {}) for one in unwrapped]
        self.modules = [names for names in found if source.is_users_module(str(names.get("__name__")))]
        self.paths = 0

    def traced(self) -> Traced:
        trace = self._explored(())
        assert trace is not None
        for position in trace.changed:
            if self.subject.slots[position].is_state:
                name = self.subject.slots[position].name
                raise Inexpressible(
                    f"updates `{name}`", "Lift the part that only reads it, or call `.eval()` first."
                )
        value, *gradients = simplify([trace.value, *trace.gradients.values()], keep_leaves=False)
        names = [str(self.leaves[position].attr) for position in trace.gradients]
        return Traced(
            {node.attr: node for node in self.leaves},
            self.dy,
            value,
            dict(zip(names, gradients, strict=True)),
            {
                node.attr: trace.shapes[node]
                for node, slot in zip(self.leaves, self.subject.slots, strict=True)
                if slot.is_state and _needs_shape(slot.example.shape, trace.shapes.get(node))
            },
            trace.doubts,
        )

    def _explored(self, forced: tuple[bool, ...]) -> BranchTrace | None:
        """The formulas for all the paths that start with `forced`, or None if they all raise."""
        self.paths += 1
        if self.paths > _MOST_PATHS:
            raise Inexpressible(
                "loops or branches on its scalars too often", "Lift a function that supplies them."
            )
        way = Branches(self.leaves, self.scalars, self.dy, self.modules, forced)
        trace = None
        try:
            trace = self._run(way)
        except Inexpressible:
            raise
        except Exception as error:
            # The subject's own check of an argument's range leaves nothing to lift on that side.
            if not forced or not isinstance(error, ValueError | AssertionError | NotImplementedError):
                summary = Failure(error, ProbeRun()).summary
                raise Inexpressible(f"needs a scalar as a Python number ({summary})", SCALAR_FIX) from error
        for depth in reversed(range(len(forced), len(way.taken))):
            condition, answer = way.taken[depth]
            other = self._explored((*(earlier for _, earlier in way.taken[:depth]), not answer))
            if trace is not None and other is not None:
                trace = _joined(condition, trace, other) if answer else _joined(condition, other, trace)
            trace = trace or other
        return trace

    def _run(self, way: Branches) -> BranchTrace:
        subject = self.subject
        subject.adapter.seed(0)
        with Undo() as undo:
            tensors = subject.tensors(self._probe(), undo)
            return self._lifter.trace(subject.call, tensors, subject.wanted, way)

    def _probe(self) -> Probe:
        """The example, with an axis if it has none: torch indexes a 0-d tensor in other ways."""
        example, data = self.subject.example, self.subject.data
        return example if data is None else example.replacing(data, np.atleast_1d(example.arrays[data]))


def _needs_shape(stored: tuple[int, ...], used: tuple[int, ...] | None) -> bool:
    """Whether state is reshaped so that it lines up with other axes than NumPy would choose."""
    return used is not None and math.prod(used) == math.prod(stored) > 1 and used[-len(stored) :] != stored


def _joined(condition: Node, chosen: BranchTrace, otherwise: BranchTrace) -> BranchTrace:
    zero = const(0.0)
    gradients = {
        slot: where(condition, chosen.gradients.get(slot, zero), otherwise.gradients.get(slot, zero))
        for slot in {**chosen.gradients, **otherwise.gradients}
    }
    return BranchTrace(
        where(condition, chosen.value, otherwise.value),
        gradients,
        chosen.changed + otherwise.changed,
        {**chosen.shapes, **otherwise.shapes},
        chosen.doubts + otherwise.doubts,
    )
