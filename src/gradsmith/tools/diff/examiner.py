"""The examination of a port: a trial of each recorded call, and the findings drawn from it."""

from typing import Any

import numpy as np

from gradsmith.tools.diff.report import ComparedCall
from gradsmith.tools.model.tree import label
from gradsmith.tools.record.harness import Harness
from gradsmith.tools.record.trial import Trial, Unpaired
from gradsmith.tools.record.verdict import ReadingVerdict, judged
from gradsmith.tools.report import Finding, Severity

_FIXES = {
    "forward": "Compare this layer's own code and settings: padding, epsilon, bias, rounding, mode.",
    "input-grad": (
        "Compare the backward rules and what is detached. In MindSpore, `bprop` must use `dout`, "
        "not `out`, and calling `.construct` skips it."
    ),
    "parameter-grad": "Check that the weight is trainable, is not detached, and goes through the same rule.",
}
# By chance, few elements lie at a jump.
_SUSPICIOUS = 0.1


class Examiner:
    """The collector of a port's verdicts and findings, one call at a time."""

    def __init__(self, harness: Harness, incomplete: set[str]):
        self._harness, self._incomplete = harness, incomplete
        self.layers: list[ComparedCall] = []
        # One of each kind for a module, however often it is called.
        self.findings: dict[tuple[str, str, str], Finding] = {}
        self.skipped: dict[str, None] = {}

    def examine(self, index: int) -> None:
        call = self._harness.content.calls[index]
        modules = self._harness.counterparts(call.name)
        if not modules:
            fix = "Map it with `names` if it has another name. Otherwise it is tested as part of its parent."
            self._skip(call.name, "The port has no module of this name.", fix)
        elif call.skipped:
            fix = "Test it by other means. For a random layer, record in eval mode too."
            self._skip(call.name, f"It cannot be compared: {call.skipped}.", fix)
        for module in () if call.skipped else modules:
            try:
                self._try(index, module)
            except Unpaired as error:
                self._fail(call.name, "forward", str(error), _FIXES["forward"])
            except Exception as error:
                said = " ".join(str(error).split())[:400]
                message = f"On the reference's arguments it raises {type(error).__name__}: {said}"
                self._fail(call.name, "raised", message, "Give it the reference's signature and sizes.")

    def _try(self, index: int, module: Any) -> None:
        harness, calls = self._harness, self._harness.content.calls
        name, trial, probed = calls[index].name, Trial(harness, index, module).run(), set[int]()
        while not trial.suspects <= probed:
            probed |= trial.suspects
            trial = Trial(harness, index, module, probed=probed).run()
        inlined = [calls[inner] for inner in trial.inlined if not calls[inner].inline]
        if blocker := next((inner for inner in inlined if inner.skipped), None):
            message = f"It includes `{blocker.name}`, which cannot be compared: {blocker.skipped}."
            self._skip(name, message, "Give the port a module for that, or record in eval mode.")
            return
        for inner in inlined:
            if any(other is not module for other in harness.counterparts(inner.name)):
                message = (
                    f"The port has this module, and `{label(name)}` does not call it as the reference does."
                )
                fix = "Call it as `module(x)`, outside compiled code. `.construct` skips a Cell's `bprop`."
                self._add("not-called", "warning", inner.name, message, fix)

        def again(nudge: Any) -> Any:
            try:
                return Trial(harness, index, module, nudge, probed).run().readings
            except Exception:
                # Such as a check on its arguments' range. The faults found so far stand.
                return []

        verdicts = judged(trial.readings, again)
        errors = {kind: [one.error for one in verdicts if one.reading.kind == kind] for kind in _FIXES}
        is_ok = not any(verdict.wrong for verdict in verdicts)
        self.layers.append(ComparedCall(name, is_ok, *(max(errors[kind], default=None) for kind in _FIXES)))
        if is_ok:
            self._remark(name, verdicts)
        else:
            # Readings start with forward, whose fault would explain the others.
            lacks = not self._incomplete.isdisjoint([name, *(inner.name for inner in inlined)])
            self._accuse(name, next(verdict for verdict in verdicts if verdict.wrong), lacks)

    def _accuse(self, name: str, verdict: ReadingVerdict, lacks_weights: bool) -> None:
        reading = verdict.reading
        expected, actual = (one.astype(np.float64).reshape(-1) for one in (reading.expected, reading.actual))
        message = (
            f"{verdict.wrong:,} of the {expected.size:,} elements of {reading.what} differ, with errors "
            f"of up to {verdict.error:.2g} (tolerance {verdict.tolerance:.2g}). The worst is "
            f"{actual[verdict.worst]:.6g} in the port, and {expected[verdict.worst]:.6g} in the reference."
        )
        fix = "See the finding about its weights first." if lacks_weights else _FIXES[reading.kind]
        self._add(reading.kind, "error", name, message, fix)

    def _remark(self, name: str, verdicts: list[ReadingVerdict]) -> None:
        for verdict in verdicts:
            reading = verdict.reading
            if reading.kind != "forward" and reading.expected.size and not reading.expected.any():
                message = f"In the reference, {reading.what} is all zero, so the comparison says little."
                self._add("zero-grad", "note", name, message, "If it should not be, record other inputs.")
            elif verdict.excused:
                is_many = (
                    reading.kind != "parameter-grad" and verdict.excused > _SUSPICIOUS * reading.actual.size
                )
                message = (
                    f"{verdict.excused:,} of the {reading.actual.size:,} elements of {reading.what} differ, "
                    f"but are within rounding of a jump or of a sum that cancels."
                )
                fix = "So many suggest another convention at ties, such as > for >=." if is_many else ""
                self._add("excused", "warning" if is_many else "note", name, message, fix)

    def _skip(self, name: str, message: str, fix: str) -> None:
        self.skipped[name] = None
        self._add("skipped", "warning", name, message, fix)

    def _fail(self, name: str, code: str, message: str, fix: str) -> None:
        self.layers.append(ComparedCall(name, False, np.inf))
        self._add(code, "error", name, message, fix)

    def _add(self, code: str, severity: Severity, name: str, message: str, fix: str) -> None:
        self.findings.setdefault((code, severity, name), Finding(code, severity, label(name), message, fix))
