"""The examination of a port: trials of each recorded call, until it is clear whether the port agrees."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from gradsmith.tools.diff.spread import Spread, compare_spread
from gradsmith.tools.model import nested
from gradsmith.tools.record.fitting import Fit, Leftover
from gradsmith.tools.record.harness import Harness
from gradsmith.tools.record.readings import Nudge, Reading
from gradsmith.tools.record.trial import Conditions, Trial
from gradsmith.tools.record.values import Stored
from gradsmith.tools.record.verdict import ReadingVerdict, judged

# With more draws than this, only all of them are mirrored at once.
_MOST_MIRRORED = 3


class Outcome(NamedTuple):
    """A trial, and the judgement of it."""

    trial: Trial
    verdicts: list[ReadingVerdict]
    # For a layer that has run on noise of its own: each reading whose spread is wrong, with why.
    spread: Spread | None = None

    @property
    def wrong(self) -> list[ReadingVerdict]:
        return [verdict for verdict in self.verdicts if verdict.wrong]

    @property
    def is_forward_ok(self) -> bool:
        faults = [one.reading for one in self.wrong]
        faults += [reading for reading, _ in self.spread.faults] if self.spread else []
        return not self.trial.misfits and all(reading.kind != "forward" for reading in faults)

    @property
    def is_ok(self) -> bool:
        return not (self.trial.misfits or self.wrong or (self.spread and self.spread.faults))


class Examiner:
    """The runner of trials of one recorded call on one module of the port."""

    def __init__(self, harness: Harness, index: int, module: Any):
        self._harness, self._index, self._module = harness, index, module
        self._call = harness.content.calls[index]

    def outcome(self) -> Outcome:
        """The outcome of the call. It raises whatever the module does.

        Keywords that the port lacks are dropped, or failing that go by position.
        """
        forward, arguments = self._harness.sandbox.adapter.forward_of(self._module), self._call.arguments
        fits: dict[tuple[Any, ...], Leftover] = {}
        for leftover in get_args(Leftover):
            fits.setdefault(tuple(Fit(forward, arguments, leftover).dropped), leftover)
        outcomes: list[Outcome | Exception] = []
        for leftover in fits.values():
            try:
                outcomes.append(outcome := self._with_noise(Conditions(leftover=leftover)))
            except Exception as error:
                outcomes.append(error)
            else:
                if outcome.is_forward_ok:
                    self._harness.leftovers[self._index] = leftover
                    return outcome
        # The fit that comes closer is probably the one that is meant.
        if (
            len(fits) > 1
            and isinstance(other := outcomes[1], Outcome)
            and _errors(other) < _errors(outcomes[0])
        ):
            self._harness.leftovers[self._index] = other.trial.conditions.leftover
            return other
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]

    def of_right_results(self, outcome: Outcome) -> list[ReadingVerdict]:
        """The wrong gradients that come from results whose values are right."""
        right = [
            one.reading.stored for one in outcome.verdicts if one.reading.kind == "forward" and not one.wrong
        ]
        paths = [path for path, stored in nested.leaves(self._call.result, Stored).items() if stored in right]
        # The recorded parts stop at each child's result, and so do not fit a port that lacks the child.
        is_comparable = outcome.spread is None and len(outcome.trial.parts) == 1
        return [
            verdict
            for path in paths
            if is_comparable and path in self._call.result_grads
            for verdict in self._judged(self._run(outcome.trial.conditions._replace(only=path))).wrong
            if verdict.reading.kind == "input-grad"
        ]

    def transposed_weight(self, outcome: Outcome) -> str | None:
        """The name of a square weight whose transpose gives the right values."""
        for loan in self._harness.loans_of(self._module) if outcome.spread is None else ():
            if len(loan.shape) > 1 and loan.shape[0] == loan.shape[1] > 1:
                readings = self._again(outcome.trial.conditions._replace(transposed=loan))
                verdicts = judged([one for one in readings if one.kind == "forward"], lambda nudge: [])
                if verdicts and not any(verdict.wrong for verdict in verdicts):
                    return loan.weight.names[0]
        return None

    def _with_noise(self, conditions: Conditions) -> Outcome:
        trial = self._run(conditions)
        while not trial.suspects <= trial.conditions.probed:
            trial = self._run(conditions._replace(probed=trial.conditions.probed | trial.suspects))
        if trial.noise.has_other_kind and not trial.noise.is_paired:
            split = self._run(trial.conditions._replace(box_muller=True))
            trial = split if split.noise.is_paired else trial
        conditions = trial.conditions
        if any(call.skipped for call in trial.parts):
            return Outcome(trial, [])
        if trial.noise.is_paired and not any(call.random for call in trial.parts):
            outcome = self._judged(trial)
            for mirrored in () if outcome.is_forward_ok else _mirrorings(trial.noise.count):
                other = self._run(conditions._replace(mirrored=mirrored))
                # Looking for excuses takes nine more trials, and the right mirroring comes much closer.
                is_closer = (
                    _errors(Outcome(other, judged(other.readings, lambda nudge: []))) < _errors(outcome) / 2
                )
                if is_closer and (closer := self._judged(other)).is_forward_ok:
                    return closer
            if outcome.is_forward_ok or not trial.noise.is_reshaped:
                return outcome
        if trial.misfits:
            return Outcome(trial, [])
        seems_steady = self._harness.sandbox.adapter.replaces_noise and trial.noise.is_untouched
        conditions = conditions._replace(replays_noise=False)
        trial = self._run(conditions)
        found = compare_spread(trial.readings, lambda: self._run(conditions).readings, seems_steady)
        if found.is_random or any(verdict.wrong for verdict in found.verdicts):
            return Outcome(trial, found.verdicts, found)
        return Outcome(trial, found.verdicts)

    def _judged(self, trial: Trial) -> Outcome:
        def again(nudge: Nudge | None) -> Sequence[Reading]:
            return self._again(trial.conditions._replace(nudge=nudge))

        return Outcome(trial, judged(trial.readings, again))

    def _again(self, conditions: Conditions) -> Sequence[Reading]:
        try:
            return self._run(conditions).readings
        except Exception:
            # Such as a check on its arguments' range. The faults found so far stand.
            return []

    def _run(self, conditions: Conditions) -> Trial:
        return Trial(self._harness, self._index, self._module, conditions).run()


def _errors(outcome: Outcome | Exception) -> float:
    """A measure of how wrong the results are, by which two outcomes of one call are ranked."""
    if isinstance(outcome, Exception) or outcome.trial.misfits:
        return math.inf
    return sum(one.error * one.wrong for one in outcome.wrong if one.reading.kind == "forward")


def _mirrorings(count: int) -> Iterator[Sequence[int]]:
    for size in range(count, 0, -1) if count <= _MOST_MIRRORED else [count]:
        yield from itertools.combinations(range(count), size)
