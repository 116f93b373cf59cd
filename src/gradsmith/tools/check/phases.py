"""The order in which a subject is searched for faults, and the same for each op that a model has called."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import Op
from gradsmith.tools.check import pictures
from gradsmith.tools.check.clock import OutOfTime
from gradsmith.tools.check.faults import calling, comparing, conduct, extremes, gradients, uses
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.first_order import FirstOrder
from gradsmith.tools.check.opening import Bench, Reference, name_of
from gradsmith.tools.check.parts import sampling
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.rule_calls import Part
from gradsmith.tools.check.runs import Failure
from gradsmith.tools.check.subject import LARGE, Subject

# Seconds for a large or slow subject.
ALLOWED = 7.0
# What a phase looks at, in words, and the call that does so.
Phase = tuple[str, Callable[[], object]]


class Examination:
    """One subject's check. Without `in_full`, it leaves out compilers and other transforms."""

    def __init__(self, subject: Subject, bench: Bench, findings: Findings, in_full: bool = True):
        self.subject, self.findings, self._bench, self._in_full = subject, findings, bench, in_full
        self.pictures: list[pictures.Picture] = []
        self._is_model = subject.size > LARGE and len(subject.layers) > 1
        self._probes = Probes(subject)
        self._called: list[Part] = []
        self._gaps: list[str] = []

    def run(self, against: object = None) -> "Examination":
        subject, findings, clock = self.subject, self.findings, self._bench.clock
        left = ["anything"]
        try:
            self._called = list(calling.check_calls(subject, findings).parts.values())
            if not conduct.check_example(subject, findings):
                return self
            phases = list(
                self._phases(None if against is None else self._bench.open_beside(subject, against))
            )
            left = [name for name, _ in phases]
            for name, phase in phases:
                clock.phase = f"{name}, phase {len(phases) - len(left) + 1} of {len(phases)}"
                phase()
                left.pop(0)
        except OutOfTime:
            self._note_left("Time ran out", left)
        except Failure as failure:
            self._note_left(f"It began to fail on an input that it had taken ({failure.summary})", left)
        else:
            gradients.note_if_unjudged(subject, findings)
        self._note_gaps()
        return self

    def _phases(self, reference: Reference | None) -> Iterator[Phase]:
        """The phases in order. Those that find most in the least time come first."""
        subject, probes, findings = self.subject, self._probes, self.findings
        # A gradsmith op has no state, and no code of the user's runs on tensors.
        is_hand_made = subject.opened.op is None
        if self._is_model:
            yield "the ops inside it", self._check_parts
        yield "parameters", partial(uses.check_parameters, subject, findings)
        yield "backward", partial(conduct.check_backward, probes, findings)
        if reference is not None:
            yield "`against`", partial(comparing.check_against, probes, reference, findings)
        first_order = FirstOrder(probes, self._called, self._bench, findings)
        yield "gradients", first_order.check_whole
        if not self._is_model:
            yield "single results", lambda: self.pictures.extend(first_order.check_results(reference))
            yield "the ops inside it", first_order.check_parts
        if is_hand_made:
            yield "frozen inputs", partial(uses.check_frozen, probes, findings)
            yield "inference", partial(uses.check_inference, probes, findings)
            yield "layouts", partial(uses.check_layouts, probes, findings)
            yield "shared state", partial(uses.check_second_call, probes, findings)
        yield "finite values", partial(extremes.check_values, probes, findings)
        yield "finite gradients", partial(extremes.check_finite, probes, findings)
        yield "second order", partial(gradients.check_second_order, probes, findings)
        ops = [subject.opened.op, *(part.call.op for part in self._called)]
        widens = any(isinstance(op, Op) and op._definition.widens for op in ops)
        yield "dtypes", partial(extremes.check_dtypes, probes, widens, findings)
        yield "NaN", partial(extremes.check_nan, probes, reference, findings)
        if self._in_full and is_hand_made and not self._is_model:
            yield "transforms", partial(conduct.check_transforms, subject, findings)
        yield "pictures", lambda: self.pictures.extend(pictures.of(probes, findings))

    def _check_parts(self) -> None:
        for part in self._called:
            examination = examine_part(part, self.subject.framework, self._bench, self.findings)
            for finding in examination.findings.kept() if examination else ():
                if finding.severity != "note":
                    self.findings.adopt(finding, finding.where, f"In `{name_of(part.call.op)}`")

    def _note_left(self, why: str, phases: list[str]) -> None:
        if left := [name for name in phases if name != "pictures"]:
            self._gaps.append(f"{why} before it was checked for {', '.join(left)}.")

    def _note_gaps(self) -> None:
        subject = self.subject
        whole = f"This is a whole model, of {subject.size:,} elements, and few of them can be tried."
        fix = (
            "Pass smaller examples. For a model, `gs.audit(model, x)` checks each hand-written op inside it."
        )
        if said := [whole] * self._is_model + self._gaps:
            self.findings.add("incomplete", subject.name, " ".join(said), fix)


def examine_part(part: Part, framework: str, bench: Bench, outer: Findings) -> Examination | None:
    """The check of an op on a sample of its real arguments. None if it has no tensor that can be probed."""
    findings = Findings(outer.ignored)
    try:
        whole = sampling.whole(part, framework, bench)
    except GradsmithError:
        return None
    try:
        if not conduct.check_example(whole, findings):
            return Examination(whole, bench, findings)
        sample = sampling.smaller(whole)
    except OutOfTime:
        sample = whole
    examination = Examination(sample, bench, findings, in_full=False).run()
    if sample is not whole:
        with suppress(OutOfTime, Failure):
            gradients.check_real_size(Probes(whole), findings)
    return examination
