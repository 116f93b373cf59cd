"""The rehearsal of a new recording: the reference repeats each call alone, just as a port will have to.

That shows what the call's own code does to the weights, and finds the calls that cannot be repeated. Such a
call is *stuck*: it depends on an earlier call, or on something that a child has left in an attribute.
"""

import copy
from collections.abc import Iterator
from typing import Any

from gradsmith.adapters import Recorder
from gradsmith.tools import progress
from gradsmith.tools.model import nested
from gradsmith.tools.record.content import Arrays
from gradsmith.tools.record.harness import Harness
from gradsmith.tools.record.trial import Conditions, Trial
from gradsmith.tools.record.values import Stored
from gradsmith.tools.record.verdict import are_identical, judged

# A call with more results than this keeps only the sum of their gradients.
_MOST_RESULTS = 8


class Rehearsal:
    """The trials that complete each call of a new recording."""

    def __init__(self, adapter: Recorder, harness: Harness, arrays: Arrays):
        self._adapter, self._harness, self._arrays = adapter, harness, arrays
        self._calls = harness.content.calls
        # A call that is skipped already has arguments that a trial cannot make.
        self._order = [i for i in harness.content.in_order_of_return() if not self._calls[i].skipped]
        # The calls that set attributes of their modules.
        self._setters: set[int] = set()

    def run(self) -> None:
        """Makes what a stuck call needs inline, until an enclosing call has it all and can be repeated."""
        calls = self._calls
        stuck = self._repeat_all(self._order)
        alone = [*map(copy.copy, calls)] if stuck else calls
        while stuck and 0 in self._order:
            changed = {outer for index in self._inline_for(stuck) for outer in self._running(index)}
            stuck = self._repeat_all([index for index in self._order if index in changed], by_module=True)
        if calls[0].skipped:
            # Even the model does not hold it all, so the calls that can run alone should.
            calls[:] = alone

    def _inline_for(self, stuck: list[int]) -> set[int]:
        """Makes inline the setters within each stuck call, or failing that, all the calls of its module."""
        calls, found, names = self._calls, set[int](), set[str]()
        for index in stuck:
            inside = set[int]()
            for setter in self._setters.intersection(range(index + 1, self._harness.ends[index])):
                while setter != index:
                    inside |= set() if calls[setter].inline else {setter}
                    setter = calls[setter].parent or 0
            found |= inside
            names |= set() if inside else {calls[index].name}
        found |= {i for i, call in enumerate(calls) if i and call.name in names and not call.inline}
        for index in found:
            calls[index].inline = True
        return found

    def _running(self, index: int) -> Iterator[int]:
        """The enclosing calls whose trials run this one."""
        while self._calls[index].inline and (parent := self._calls[index].parent) is not None:
            yield (index := parent)

    def _repeat_all(self, indexes: list[int], by_module: bool = False) -> list[int]:
        """Returns the stuck calls. With `by_module`, so are all later calls of a stuck call's module."""
        reasons: dict[str, str | None] = {}
        for index in progress.shown(indexes, "gs.record, calls"):
            call = self._calls[index]
            call.weight_grads, call.updates, call.result_grads = {}, {}, {}
            try:
                call.skipped = reasons.get(call.name) or self._repeat(index)
            except Exception as error:
                said = str(error).partition("\n")[0]
                call.skipped = f"it fails when it is run alone ({type(error).__name__}: {said})"
            reasons[call.name] = call.skipped if by_module else None
        return [index for index in indexes if self._calls[index].skipped]

    def _repeat(self, index: int) -> str | None:
        """Records what the call's own code does to the weights, or says why it is stuck."""
        harness, call = self._harness, self._calls[index]
        module = harness.modules[call.name]

        def run(**conditions: Any) -> Trial:
            return Trial(harness, index, module, Conditions(**conditions)).run(compare_weights=False)

        state = self._adapter.random_state()
        trial = run()
        if trial.leaves_state:
            self._setters.add(index)
        if trial.template is not None:
            harness.templates[index] = trial.template
        has_unseen_noise = not trial.noise.count and self._adapter.random_state() != state
        call.random = has_unseen_noise or not trial.noise.is_paired
        if not call.random and (
            trial.misfits
            or any(one.wrong for one in judged(trial.readings, lambda nudge: run(nudge=nudge).readings))
        ):
            call.random = not are_identical(trial.readings, run().readings)
            if not call.random:
                return "it depends on state besides its arguments and weights"
        results = [path for path, stored in nested.leaves(call.result, Stored).items() if stored.grad]
        paths = {id(stored): path for path, stored in nested.leaves(call.arguments, Stored).items()}
        for result in results if 1 < len(results) <= _MOST_RESULTS and not call.random else ():
            gradients = (one for one in run(only=result).readings if one.kind == "input-grad")
            call.result_grads[result] = {
                paths[id(one.stored)]: self._arrays.add(one.actual) for one in gradients if one.actual.any()
            }
        shapes = {loan.weight.names[0]: loan.shape for loan in harness.loans_within(module)}
        direct = {loan.weight.names[0] for loan in harness.loans_of(module)}
        for name, gradient in trial.weights.gradients.items():
            if name in direct or gradient.any():
                call.weight_grads[name] = self._arrays.add(gradient.reshape(shapes[name]))
        call.updates = {name: self._arrays.add(values) for name, values in trial.weights.updates.items()}
        return None
