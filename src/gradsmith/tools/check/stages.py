"""The order in which a subject is searched for faults, and the same for each op that a model has called."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gradsmith.errors import GradsmithError
from gradsmith.tools.check import pictures, sampling
from gradsmith.tools.check.clock import OutOfTime
from gradsmith.tools.check.faults import comparing, conduct, extremes, gradients, surrogates, uses
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench, Reference, name_of
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.rule_calls import Part
from gradsmith.tools.check.subject import LARGE, Subject

# Seconds for a large or slow subject.
ALLOWED = 7.0
# What a stage looks at, in words, and the call that does so.
Stage = tuple[str, Callable[[], object]]


class Examination:
    """One subject's check. Without `in_full`, it leaves out compilers and other transforms."""

    def __init__(self, subject: Subject, bench: Bench, findings: Findings, in_full: bool = True):
        self.subject, self.findings, self._bench, self._in_full = subject, findings, bench, in_full
        self.pictures: list[pictures.Picture] = []
        self._is_model = subject.size > LARGE and len(subject.layers) > 1

    def run(self, against: object = None) -> "Examination":
        subject, findings, clock = self.subject, self.findings, self._bench.clock
        left = ["anything"]
        try:
            parts = list(conduct.check_calls(subject, findings).parts.values())
            if not conduct.check_example(subject, findings):
                return self
            reference = None if against is None else self._bench.open_beside(subject, against)
            stages = list(self._stages(Probes(subject), parts, reference))
            left = [name for name, _ in stages]
            for name, stage in stages:
                clock.stage = f"{name}, stage {len(stages) - len(left) + 1} of {len(stages)}"
                stage()
                left.pop(0)
        except OutOfTime:
            pass
        else:
            gradients.note_if_unjudged(subject, findings)
        self._note_gaps([name for name in left if name != "pictures"])
        return self

    def _stages(self, probes: Probes, parts: Sequence[Part], reference: Reference | None) -> Iterator[Stage]:
        """What finds most in the least time comes first."""
        subject, findings = self.subject, self.findings
        if self._is_model:
            yield "the ops inside it", partial(self._check_parts, parts)
        yield "parameters", partial(uses.check_parameters, subject, findings)
        yield "backward", partial(conduct.check_backward, probes, findings)
        if reference is not None:
            yield "`against`", partial(comparing.check_against, probes, reference, findings)
        yield "gradients", partial(gradients.check_first_order, probes, parts, self._bench, findings)
        yield "surrogates", partial(surrogates.check_direction, probes, findings)
        # Our own ops on NumPy arrays have no tape, and no state.
        if subject.framework != "numpy":
            yield "frozen inputs", partial(uses.check_frozen, probes, findings)
            yield "inference", partial(uses.check_inference, probes, findings)
            yield "layouts", partial(uses.check_layouts, probes, findings)
            yield "shared state", partial(uses.check_second_call, probes, findings)
        yield "finite values", partial(extremes.check_values, probes, findings)
        yield "finite gradients", partial(extremes.check_finite, probes, findings)
        yield "second order", partial(gradients.check_second_order, probes, findings)
        yield "dtypes", partial(extremes.check_dtypes, probes, findings)
        yield "NaN", partial(extremes.check_nan, probes, reference, findings)
        if self._in_full and not self._is_model:
            yield "transforms", partial(conduct.check_transforms, subject, findings)
        yield "pictures", lambda: self.pictures.extend(pictures.of(probes, findings))

    def _check_parts(self, parts: Sequence[Part]) -> None:
        for part in parts:
            name = name_of(part.call.op)
            examination = examine_part(part, self.subject.framework, self._bench, self.findings)
            for finding in examination.findings.kept() if examination else ():
                if finding.severity != "note":
                    named = replace(finding, message=f"In `{name}`: {finding.message}")
                    self.findings.found.setdefault((finding.code, finding.where), named)

    def _note_gaps(self, left: Sequence[str]) -> None:
        subject, said = self.subject, []
        if self._is_model:
            said.append(f"This is a whole model, of {subject.size:,} elements, and few of them can be tried.")
        if left:
            said.append(f"Time ran out before it was checked for {', '.join(left)}.")
        fix = (
            "Pass smaller examples. For a model, `gs.audit(model, x)` checks each hand-written op inside it."
        )
        if said:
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
        _confirm(whole, findings)
    return examination


def _confirm(whole: Subject, findings: Findings) -> None:
    """A rule may hold a size as a constant, and so be right for the real tensors alone."""
    for slot in [slot for slot in whole.wanted if (slot, "wrong-grad") in findings.spots]:
        try:
            is_right = gradients.is_right(Probes(whole), slot)
        except OutOfTime:
            return
        if is_right:
            old = findings.found.pop(("wrong-grad", slot))
            del findings.spots[slot, "wrong-grad"]
            message = f"It is right for the real shapes, and not for smaller ones. {old.message}"
            findings.add("unsupported", old.where, message, "Nothing, unless they can change.", about=slot)
