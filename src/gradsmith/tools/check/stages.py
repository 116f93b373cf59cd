"""The order in which a subject is searched for faults, and the same for its parts and its single results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import Op, ScanOp
from gradsmith.tools.check import pictures
from gradsmith.tools.check.clock import OutOfTime
from gradsmith.tools.check.faults import calling, comparing, conduct, extremes, gradients, surrogates, uses
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench, Reference, name_of
from gradsmith.tools.check.parts import nesting, sampling
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.rule_calls import Part, kind_of, rule_calls_of
from gradsmith.tools.check.runs import Failure, has_gradient, weights
from gradsmith.tools.check.subject import LARGE, Subject

# Seconds for a large or slow subject.
ALLOWED = 7.0
# How many parts and results of a subject are judged alone, and how many levels of parts within parts.
_MOST_PARTS, _MOST_RESULTS, _DEEPEST = 8, 4, 4
# What a stage looks at, in words, and the call that does so.
Stage = tuple[str, Callable[[], object]]


class Examination:
    """One subject's check. Without `in_full`, it leaves out compilers and other transforms."""

    def __init__(
        self, subject: Subject, bench: Bench, findings: Findings, in_full: bool = True, depth: int = 0
    ):
        self.subject, self.findings, self._bench = subject, findings, bench
        self._in_full, self._depth = in_full, depth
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
            stages = list(
                self._stages(None if against is None else self._bench.open_beside(subject, against))
            )
            left = [name for name, _ in stages]
            for name, stage in stages:
                clock.stage = f"{name}, stage {len(stages) - len(left) + 1} of {len(stages)}"
                stage()
                left.pop(0)
        except OutOfTime:
            self._note_left("Time ran out", left)
        except Failure as failure:
            self._note_left(f"It began to fail on an input that it had taken ({failure.summary})", left)
        else:
            gradients.note_if_unjudged(subject, findings)
        self._note_gaps()
        return self

    def _stages(self, reference: Reference | None) -> Iterator[Stage]:
        """The stages in order. Those that find most in the least time come first."""
        subject, probes, findings = self.subject, self._probes, self.findings
        # A gradsmith op has no state, and no code of the user's runs on tensors.
        is_hand_made = subject.opened.op is None
        if self._is_model:
            yield "the ops inside it", self._check_parts
        yield "parameters", partial(uses.check_parameters, subject, findings)
        yield "backward", partial(conduct.check_backward, probes, findings)
        if reference is not None:
            yield "`against`", partial(comparing.check_against, probes, reference, findings)
        yield "gradients", partial(self._check_gradients, reference)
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

    def _check_gradients(self, reference: Reference | None = None) -> None:
        """Judges the whole, and then each result and each part, whose faults a surrogate could hide."""
        findings = self.findings
        gradients.check_first_order(self._probes, lambda: self._inside, findings)
        surrogates.check_direction(self._probes, findings)
        if self._is_model:
            return
        self._check_results(reference)
        if findings.has_any("surrogate") and not findings.has_any("wrong-grad") and not self._is_a_wrapper():
            hidden = ["wrong-grad", *["opposes-value"] * (not findings.has_any("opposes-value"))]
            for part in self._judged_parts:
                for (code, about), finding in part.findings.found.items():
                    if code in hidden:
                        findings.adopt(finding, (part, about), f"In `{part.subject.name}`")

    def _check_results(self, reference: Reference | None) -> None:
        """Uses each of several results alone. Only then can an elementwise op be judged at many points."""
        subject = self.subject
        run = subject.run(subject.example, weights)
        live = [i for i, name in enumerate(run.dtypes) if has_gradient(name) and i not in run.seen.constant]
        # What a surrogate could hide in a scan shows in its parts, at far less cost.
        may_hide = self.findings.has_any("surrogate") and not isinstance(subject.opened.op, ScanOp)
        for index in live[:_MOST_RESULTS] if len(run.dtypes) > 1 else ():
            alone, findings = replace(subject, result=index), Findings(self.findings.ignored)
            if isinstance(outcome := alone.outcome(alone.example, weights), Failure):
                how = f" when only result {index} is used"
                conduct.report_failure(alone, alone.example, outcome, self.findings, how)
                continue
            probes = Probes(alone)
            if probes.wide is None and not may_hide:
                continue
            # A result such as a quantiser's scale may pass no gradient at all, and is then not judged.
            if any(np.any(one) for _, each in probes.runs for one in each.gradients.values()):
                gradients.check_first_order(probes, lambda: self._inside, findings)
                surrogates.check_direction(probes, findings)
                if probes.wide is not None:
                    extremes.check_finite(probes, findings)
            if reference is not None and not self.findings.has_any("value-mismatch", "grad-mismatch"):
                beside = reference._replace(subject=replace(reference.subject, result=index))
                comparing.check_against(probes, beside, findings)
            self._adopt_result(index, probes, findings)

    def _adopt_result(self, index: int, probes: Probes, findings: Findings) -> None:
        self.findings.compared += findings.compared
        # A parameter need not get a gradient through every result.
        new = {
            key: finding
            for key, finding in findings.found.items()
            if finding.severity != "note"
            and finding.code not in ("zero-grad", "bypassed-rule", *findings.ignored)
            and key not in self.findings.found
            and not self.findings.has("ignores-grad", key[1])
        }
        for (_, about), finding in new.items():
            self.findings.adopt(finding, about, f"With only result {index} used")
        if new:
            drawn = pictures.of(probes, findings)
            self.pictures += [one._replace(title=f"{one.title}, for result {index}") for one in drawn]

    @cached_property
    def _contents(self) -> nesting.Contents:
        return nesting.contents_of(self.subject, self._bench)

    @cached_property
    def _parts(self) -> list[Subject]:
        """The ops inside the subject, on their real arguments."""
        opened, found = self.subject.opened, []
        called = list({kind_of(part.call.op): part for part in self._called}.values())
        if opened.rule or opened.op or self.subject.adapter.has_rule(opened.call):
            del called[:1]  # the subject itself
        for part in (*called, *self._contents.parts) if self._depth < _DEEPEST else ():
            with suppress(GradsmithError):  # it has no float tensor
                found.append(sampling.whole(part, self.subject.framework, self._bench))
        return found[:_MOST_PARTS]

    def _is_a_wrapper(self) -> bool:
        """Whether the subject only hands its data to one Function or Cell, so that both have one verdict."""
        if len(self._parts) != 1 or self._parts[0].opened.op is not None:
            return False
        pair = self.subject, self._parts[0]
        data = [None if one.data is None else one.slots[one.data].example for one in pair]
        ours, theirs = (one.attempt(one.example) for one in pair)
        return bool(ours and theirs and np.array_equal(*data) and np.array_equal(ours.values, theirs.values))  # type: ignore[arg-type]

    @cached_property
    def _judged_parts(self) -> list["Examination"]:
        """The parts, with their gradients judged and nothing else."""
        judged = []
        for whole in self._parts:
            sample = sampling.smaller(whole)
            if sample.attempt(sample.example, weights):
                part = Examination(sample, self._bench, Findings(()), depth=self._depth + 1)
                part._called = list(rule_calls_of(sample).parts.values())
                part._check_gradients()
                if sample is not whole:
                    gradients.check_real_size(Probes(whole), part.findings)
                judged.append(part)
        return judged

    @cached_property
    def _inside(self) -> gradients.Inside:
        parts, shaper = self._judged_parts, self._contents.shaper
        reasons = [f"on purpose, through `gs.{shaper}`"] * bool(shaper) + [
            f"through the surrogate of `{part.subject.name}`"
            for part in parts
            if part.findings.has_any("surrogate")
        ]
        is_wrong = any(part.findings.has_any("wrong-grad") for part in parts)
        return gradients.Inside(is_wrong, next(iter(reasons), ""))

    def _check_parts(self) -> None:
        for part in self._called:
            examination = examine_part(part, self.subject.framework, self._bench, self.findings)
            for finding in examination.findings.kept() if examination else ():
                if finding.severity != "note":
                    self.findings.adopt(finding, finding.where, f"In `{name_of(part.call.op)}`")

    def _note_left(self, why: str, stages: list[str]) -> None:
        if left := [name for name in stages if name != "pictures"]:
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
