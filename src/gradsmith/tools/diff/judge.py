"""The findings about a port's layers, drawn from the outcome of each recorded call."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gradsmith.tools.diff import hints, remarks
from gradsmith.tools.diff.causes import Caused
from gradsmith.tools.diff.examiner import Examiner, Outcome
from gradsmith.tools.diff.matching import Matching
from gradsmith.tools.diff.report import ComparedCall
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import label
from gradsmith.tools.record.content import RecordedCall
from gradsmith.tools.record.harness import Harness
from gradsmith.tools.record.trial import Trial
from gradsmith.tools.record.values import Stored, dtype_class, plain_settings
from gradsmith.tools.record.verdict import ReadingVerdict
from gradsmith.tools.report import Finding, Severity
from gradsmith.tools.report.finding import listed

_FIXES = {
    "forward": "Compare this layer's own code and settings: padding, epsilon, bias, rounding, mode.",
    "input-grad": "Compare the backward rules, and what is detached.",
    "parameter-grad": "Check that the weight is trainable, is not detached, and goes through the same rule.",
    "buffer-update": "Compare how the layer updates it, and in which mode.",
    "raised": "Give it the reference's signature and sizes.",
    "not-called": "Call it as `module(x)`, outside compiled code.",
}
_NOISE_FIX = "Compare the range or rate of its noise, the order of its draws, and what it does in training."
_MOST_NAMED = 8


class Judge:
    """The collector of a port's verdicts and findings, one call at a time."""

    def __init__(self, harness: Harness, matching: Matching):
        self._harness, self._matching, self._adapter = harness, matching, harness.sandbox.adapter
        self.layers: list[ComparedCall] = []
        # One of each kind for a module, however often it is called.
        self.findings: dict[tuple[str, str, str], Caused] = {}
        self.skipped: dict[str, None] = {}
        self._counts = Counter(call.name for call in harness.content.calls)

    def examine(self, index: int) -> None:
        call = self._harness.content.calls[index]
        modules = self._harness.counterparts(call.name)
        if not modules and call.name in self._matching.modules:
            message = "In the port it only holds weights, so it is tested as part of its parent."
            self._add("inlined", "note", call.name, message, "")
        elif not modules:
            fix = "Map it with `names` if it has another name. Otherwise it is tested as part of its parent."
            self._skip(
                call.name, "The port has no module of this name.", fix, self._matching.absence(call.name)
            )
        for module in modules:
            try:
                if call.skipped:
                    self._only_run(index, module)
                else:
                    examiner = Examiner(self._harness, index, module)
                    self._judge(index, module, examiner, examiner.outcome())
            except Exception as error:
                said = " ".join(str(error).split())[:400]
                message = f"On the reference's arguments it raises {type(error).__name__}: {said}"
                self.layers.append(ComparedCall(call.name, False, np.inf))
                self._harness.faulty.add(index)
                self._accuse("raised", call, module, message, hints.Hint("", (type(error).__name__,)))

    def _only_run(self, index: int, module: Any) -> None:
        """A call whose values cannot be compared can still show a crash."""
        call = self._harness.content.calls[index]
        reason = call.skipped or ""
        outer = call
        while outer.skipped and outer.inline and outer.parent is not None:
            outer = self._harness.content.calls[outer.parent]
        fix = (
            "Test it by other means." if outer.skipped else f"It is tested as part of `{label(outer.name)}`."
        )
        self._skip(call.name, f"It cannot be compared alone: {reason}.", fix, reason[:20])
        if not reason.startswith(("its argument", "it fails")):
            Trial(self._harness, index, module).run()

    def _judge(self, index: int, module: Any, examiner: Examiner, outcome: Outcome) -> None:
        trial, call = outcome.trial, self._harness.content.calls[index]
        if trial.template is not None:
            self._harness.templates[index] = trial.template
        if blocker := next((inner for inner in trial.parts if inner.skipped), None):
            message = f"It includes `{blocker.name}`, which cannot be compared: {blocker.skipped}."
            self._skip(
                call.name, message, "Give the port a module for that.", self._matching.absence(blocker.name)
            )
            return
        self._note_uncalled(call, module, trial)
        for remark in remarks.of_signature(call, trial):
            self._add(remark.code, remark.severity, call.name, remark.message, remark.fix)
        outcome = self._without_other_estimates(call, outcome)
        errors = (
            [one.error for one in outcome.verdicts if one.reading.kind == kind] for kind in [*_FIXES][:3]
        )
        is_ok = outcome.is_ok and call.name not in self._matching.faulty
        self.layers.append(ComparedCall(call.name, is_ok, *(max(some, default=None) for some in errors)))
        if outcome.is_ok:
            if effect := self._unrecorded_effect(call, trial):
                self._harness.unservable[index] = f"In the port, `{call.name}` {effect}."
            setting = hints.float_settings(*self._settings(call.name, module))
            for remark in remarks.of_agreement(outcome, setting):
                self._add(remark.code, remark.severity, call.name, remark.message, remark.fix, remark.cause)
            return
        self._harness.faulty.add(index)
        said = self._faults(outcome)
        if "forward" in said:
            # A wrong value explains a wrong gradient, unless that is missing or comes from another result.
            lost = self._lost_gradients(call, outcome)
            alone = [*map(_difference, lost or examiner.of_right_results(outcome))]
            said |= {"input-grad": alone, "parameter-grad": []}
        elif "input-grad" in said:
            said["input-grad"] += said.pop("parameter-grad", [])
        for code, sentences in said.items():
            if sentences:
                more = [f"So do {len(sentences) - _MOST_NAMED} more."] * (len(sentences) > _MOST_NAMED)
                hint = self._hint(code, call, module, examiner, outcome)
                # Two containers of one class hold different code.
                places = re.findall(r"`([^`]*)`", sentences[0]) if code != "buffer-update" else []
                place = tuple(re.sub(r".*\.(?=\D)|\d+", "", one) for one in places)
                hint = hint._replace(cause=(*hint.cause, *place))
                self._accuse(
                    code, call, module, "\n".join([*sentences[:_MOST_NAMED], *more]), hint, trial.parts
                )

    def _unrecorded_effect(self, call: RecordedCall, trial: Trial) -> str | None:
        """What a right call does that its recorded result would hide from its caller."""
        # What the reference has overwritten was a copy, so the recording does not show what follows from
        # that.
        if trial.overwrites and not call.overwrites and self._harness.content.version > 1:
            return "changes its argument in place"
        if trial.leaves_state and self._counts[call.name] > 1:
            return "keeps state between its calls"
        for reading in trial.readings:
            if reading.stored and len(set(map(dtype_class, reading.dtypes))) > 1:
                return f"gives {reading.dtypes[1]} for {reading.what}"
        return None

    def _faults(self, outcome: Outcome) -> dict[str, list[str]]:
        """For each kind of reading, a sentence about each that is wrong."""
        said: dict[str, list[str]] = {"forward": [*outcome.trial.misfits]}
        for reading, why in outcome.spread.faults if outcome.spread else ():
            said.setdefault(reading.kind, []).append(
                f"{why}, for {reading.what}." if reading.kind == "forward" else why
            )
        for verdict in outcome.wrong:
            said.setdefault(verdict.reading.kind, []).append(_difference(verdict))
        return {kind: sentences for kind, sentences in said.items() if sentences}

    def _lost_gradients(self, call: RecordedCall, outcome: Outcome) -> list[ReadingVerdict]:
        passed = nested.leaves(outcome.trial.fit.renamed(call.arguments), Stored).values()
        return [
            verdict
            for verdict in ([] if outcome.trial.misfits else outcome.wrong)
            if verdict.reading.kind == "input-grad"
            and verdict.reading.stored in passed
            and not verdict.reading.actual.any()
        ]

    def _hint(
        self, code: str, call: RecordedCall, module: Any, examiner: Examiner, outcome: Outcome
    ) -> hints.Hint:
        theirs, ours = self._settings(call.name, module)
        if code == "buffer-update":
            return hints.momentum(
                theirs, ours, self._harness.content.framework != self._harness.sandbox.tree.framework
            )
        if (hint := hints.settings(theirs, ours)).text:
            return hint
        calls, trial = self._harness.content.calls, outcome.trial
        included = dict.fromkeys(calls[inner].name for inner in trial.inlined if calls[inner].inline)
        for name in included:
            for inner in self._harness.counterparts(name):
                if (hint := hints.settings(*self._settings(name, inner), of=name)).text:
                    return hint
        if code == "forward" and (hint := self._hint_at_values(examiner, outcome)).text:
            return hint
        clues = [*trial.unserved.values()][:1]
        clues += [
            f"The fault may be in {listed([f'`{name}`' for name in included])}, which it includes."
        ] * bool(included)
        return hints.Hint(clues=tuple(clues))

    def _settings(self, name: str, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of the recorded module, and those of the port's."""
        return self._harness.recorded[name].settings, plain_settings(self._adapter.settings_of(module))

    def _hint_at_values(self, examiner: Examiner, outcome: Outcome) -> hints.Hint:
        if weight := examiner.transposed_weight(outcome):
            text = (
                f"It matches if transposed: swap the first two axes of `{weight}`, in the port or in `names`."
            )
            return hints.Hint(text, ("transposed",))
        if outcome.spread and not outcome.spread.is_random:
            return hints.Hint(
                "The reference draws noise here, and the port gives the same each time.", ("steady",)
            )
        if outcome.spread or outcome.trial.noise.count:
            return hints.Hint(_NOISE_FIX, ("noise",))
        unused = (one.reading for one in outcome.wrong if not one.reading.actual.any())
        if reading := next((one for one in unused if one.kind == "parameter-grad"), None):
            return hints.Hint(f"In the port {reading.what} is zero. Is that weight used?", ("unused",))
        return hints.Hint()

    def _without_other_estimates(self, call: RecordedCall, outcome: Outcome) -> Outcome:
        """Gluon's BatchNorm has no setting for the variance that it keeps, so that difference is a note."""
        verdicts = []
        for verdict in outcome.verdicts:
            reading, first = verdict.reading, next(iter(nested.leaves(call.arguments, Stored).values()), None)
            if verdict.wrong and reading.before is not None and first and self._adapter.keeps_biased_variance:
                count = self._harness.content.read(first.key).size / reading.actual.size
                share = self._harness.recorded[call.name].settings.get("momentum")
                if hints.is_other_estimate(reading.before, reading.expected, reading.actual, share, count):
                    message = f"For {reading.what}, the port divides by {count:.0f}, not by one less."
                    self._add("buffer-update", "note", call.name, message, "")
                    continue
            verdicts.append(verdict)
        return outcome._replace(verdicts=verdicts)

    def _note_uncalled(self, call: RecordedCall, module: Any, trial: Trial) -> None:
        calls = self._harness.content.calls
        for inner in (calls[index] for index in trial.inlined if index not in trial.unserved):
            if not inner.inline and any(
                other is not module for other in self._harness.counterparts(inner.name)
            ):
                message = f"The port has it, and `{label(call.name)}` does not call it as the reference does."
                self._add(
                    "not-called", "warning", inner.name, message, self._fix("not-called"), id(type(module))
                )

    def _accuse(
        self,
        code: str,
        call: RecordedCall,
        module: Any,
        message: str,
        hint: hints.Hint,
        parts: Sequence[RecordedCall] = (),
    ) -> None:
        names = (one.name for one in (call, *parts))
        cause = next(
            (self._matching.incomplete[one] for one in names if one in self._matching.incomplete), None
        )
        usual = " ".join([self._fix(code), *hint.clues])
        fix = hint.text or (usual if cause is None else "See the finding about its weights first.")
        if cause is None or hint.is_setting:
            cause = code, id(type(module)), self._harness.recorded[call.name].type, hint.cause
        self.findings.setdefault(
            (code, "error", call.name), Caused(Finding(code, "error", label(call.name), message, fix), cause)
        )

    def _fix(self, code: str) -> str:
        return f"{_FIXES[code]} {self._adapter.advice.get(code, '')}".rstrip()

    def _skip(self, name: str, message: str, fix: str, cause: Hashable) -> None:
        self.skipped[name] = None
        self.findings.setdefault(
            ("skipped", "warning", name),
            Caused(Finding("skipped", "warning", label(name), message, fix), cause),
        )

    def _add(
        self, code: str, severity: Severity, name: str, message: str, fix: str, cause: Hashable = None
    ) -> None:
        finding = Finding(code, severity, label(name), message, fix)
        self.findings.setdefault((code, severity, name), Caused(finding, (code, severity, cause)))


def _difference(verdict: ReadingVerdict) -> str:
    reading = verdict.reading
    if reading.kind.endswith("grad") and not reading.actual.any():
        return f"In the port {reading.what} is zero, and in the reference it is not."
    expected, actual = (one.reshape(-1)[verdict.worst] for one in (reading.expected, reading.actual))
    return (
        f"{verdict.wrong:,} of the {reading.expected.size:,} elements of {reading.what} differ, with errors "
        f"of up to {verdict.error:.2g} (tolerance {verdict.tolerance:.2g}). The worst is "
        f"{float(actual):.6g} in the port, and {float(expected):.6g} in the reference."
    )
