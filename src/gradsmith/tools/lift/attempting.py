"""The attempts to lift a subject: as it stands, and then with ints and flags fixed at their examples."""

import numbers
from contextlib import suppress
from itertools import zip_longest

from gradsmith.adapters.lifting import Inexpressible
from gradsmith.compiler.graph import leaves_of
from gradsmith.tools.check.opening import Bench
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.subject import Subject
from gradsmith.tools.lift import building, parameters, resizing, tracing
from gradsmith.tools.lift.exploring import Traced
from gradsmith.tools.lift.parameters import OpParameter
from gradsmith.tools.lift.verifying import Differs, Verifier


def verified(subject: Subject, bench: Bench) -> Verifier:
    """The first op that equals the subject. A refusal is that of the last attempt, with every int fixed."""
    tracing.check_results(subject)
    listed = parameters.of(subject)
    ints = tuple(one.name for one in listed if isinstance(one.value, numbers.Integral))
    *earlier, last = dict.fromkeys([(), *((name,) for name in ints), ints])
    for names in earlier:
        with suppress(Inexpressible):
            return _Attempt(subject, parameters.pinned(listed, names), bench).verified()
    return _Attempt(subject, parameters.pinned(listed, last), bench).verified()


def holds_at_other_ranks(subject: Subject, lifted: Verifier) -> bool:
    # State that is lined up with an axis has its own warning, and noise takes many runs to compare.
    if not lifted.traced.reduces and (lifted.traced.shapes or Probes(subject).is_random):
        return True
    return all(map(lifted.holds_for, resizing.with_more_axes(subject)))


class _Attempt:
    """One attempt, with one set of parameters."""

    def __init__(self, subject: Subject, listed: list[OpParameter], bench: Bench):
        self._subject, self._listed, self._bench = subject, listed, bench

    def verified(self) -> Verifier:
        subject = self._subject
        first = tracing.trace(subject, self._listed)
        if not first.reduces:
            with suppress(Differs):
                return self._checked(first, subject)
        # An example's sizes hide things: an axis of size 1, or a row that is one group long.
        state = {one.value.slot: one.name for one in self._listed if one.origin is None}
        used = {slot: first.shapes[name] for slot, name in state.items() if name in first.shapes}
        larger = resizing.doubled(subject, used)
        second = tracing.trace(larger, self._listed)
        try:
            return self._at_any_rank(self._checked(second, subject, larger), larger, counts=False)
        except Differs:
            pairs = zip(first.notes.numbers, second.notes.numbers, strict=False)
            cause = next((error for (a, error), (b, _) in pairs if repr(a) != repr(b)), None)
            if cause is None:
                raise
        with suppress(Inexpressible):
            lifted = self._checked(tracing.trace(larger, self._listed, counts=True), subject, larger)
            return self._at_any_rank(lifted, larger, counts=True)
        cause.action = f"has a value that its trace does not give at other sizes: it {cause.action}"
        raise cause

    def _at_any_rank(self, lifted: Verifier, larger: Subject, counts: bool) -> Verifier:
        """The op, or a better one. Code such as `rms_norm` names the last axis by a number from the front."""
        subject = self._subject
        if lifted.traced.reduces and not holds_at_other_ranks(subject, lifted):
            with suppress(Inexpressible):
                traced = tracing.trace(larger, self._listed, counts, from_the_end=True)
                if holds_at_other_ranks(subject, other := self._checked(traced, subject, larger)):
                    return other
        return lifted

    def _checked(self, traced: Traced, subject: Subject, larger: Subject | None = None) -> Verifier:
        listed = [one for one in self._listed if not self._is_in_the_way(one, traced)]
        op = building.op(subject.name, listed, traced, tracing.widens(subject))
        lifted = Verifier(listed, traced, op, self._bench)
        lifted.verify(subject)
        if larger is not None and larger is not subject:
            lifted.compare(larger)
        return lifted

    def _is_in_the_way(self, parameter: OpParameter, traced: Traced) -> bool:
        """Whether this is state that nothing reads, and that would not broadcast to the result."""
        if parameter.origin is not None or traced.leaves[parameter.name] in leaves_of(traced.formulas):
            return False
        whole = self._subject.run(self._subject.example).shapes[0]
        shape = self._subject.slots[parameter.value.slot].example.shape
        return any(size not in (1, full) for size, full in zip_longest(shape[::-1], whole[::-1], fillvalue=1))
