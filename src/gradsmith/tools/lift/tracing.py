"""The tracing of a subject of `gs.lift`, with its numbers as tensors, and the checks that come first."""

import inspect

import numpy as np

from gradsmith.adapters import LIFTER
from gradsmith.adapters.lifting import Branches, BranchTrace, Inexpressible
from gradsmith.adapters.undo import Undo
from gradsmith.compiler.graph import leaf
from gradsmith.tools.check import source
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import SlotRef, Subject
from gradsmith.tools.lift import parameters
from gradsmith.tools.lift.exploring import Traced, explore, refusing_python_noise
from gradsmith.tools.lift.parameters import OpParameter


def check_results(subject: Subject) -> None:
    """Raises unless the results are floats, and the same for the same seed."""
    for dtype in subject.run(subject.example, weights).dtypes:
        if "float" not in dtype:
            raise Inexpressible(f"returns {dtype}", "An op returns floats, so cast the result.")
    with Undo() as undo, refusing_python_noise():
        tensors = subject.tensors(subject.example, undo)
        results = []
        for _ in range(3):
            subject.adapter.seed(0)
            fresh = [
                one if slot.is_state else subject.adapter.snapshot(one)
                for one, slot in zip(tensors, subject.slots, strict=True)
            ]
            results.append(np.concatenate([subject.adapter.array(y).ravel() for y in subject.call(fresh)]))
    if not all(np.array_equal(results[0], other, equal_nan=True) for other in results[1:]):
        raise Inexpressible(
            "gives another result each time, from state that it keeps or a generator of its own",
            "Lift the part that has no state, and pass the state as an input.",
        )


def widens(subject: Subject) -> bool:
    """Whether the results are float32 where every tensor has half precision."""
    run = subject.attempt(subject.example._replace(dtype="bfloat16"))
    return run is not None and set(run.dtypes) == {"float32"}


def trace(
    original: Subject, listed: list[OpParameter], counts: bool = False, from_the_end: bool = False
) -> Traced:
    """The subject's formulas. `Branches` describes the two flags."""
    rules = [*original.run(original.example, weights).seen.rules, original.opened.forward]
    found = [getattr(inspect.unwrap(one), "__globals__", {}) for one in rules if callable(one)]
    modules = [names for names in found if source.is_users_module(str(names.get("__name__")))]
    errors = []
    # A number may later be given as a tensor that is learned, so it gets its gradient if the code has one.
    for differentiated in (True, False):
        subject, given = parameters.as_tensors(original, listed, "float64", differentiated)
        try:
            return _traced(subject, given, modules, counts, from_the_end)
        except Inexpressible as error:
            errors.append(error)
    raise errors[-1]


def _traced(
    subject: Subject,
    listed: list[OpParameter],
    modules: list[dict[str, object]],
    counts: bool,
    from_the_end: bool,
) -> Traced:
    lifter, slots, data = LIFTER.of(subject.framework), subject.slots, subject.data
    named = {one.value.slot: one.name for one in listed if isinstance(one.value, SlotRef)}
    leaves = [leaf(named[position]) for position in range(len(slots))]
    scalars = frozenset(node for i, node in enumerate(leaves) if slots[i].example.size == 1 and i != data)
    state = frozenset(node for i, node in enumerate(leaves) if slots[i].is_state)
    probe = subject.example
    if data is not None:
        # torch indexes a 0-d tensor in other ways.
        probe = probe.replacing(data, np.atleast_1d(probe.arrays[data]))

    def run(way: Branches) -> BranchTrace:
        subject.adapter.seed(0)
        with Undo() as undo:
            return lifter.trace(subject.call, subject.tensors(probe, undo), subject.wanted, way)

    traced = explore(run, Branches(leaves, scalars, state, modules, counts, from_the_end))
    for slot in (slots[position] for position in traced.notes.changed):
        if slot.is_state:
            raise Inexpressible(
                f"updates `{slot.name}`", "Lift the part that only reads it, or call `.eval()` first."
            )
    return traced
