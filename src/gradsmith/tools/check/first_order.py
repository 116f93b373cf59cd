"""The check of first-order gradients: of the whole subject, of each result, and of each op inside it.

Where the value jumps, any gradient of the whole counts as a surrogate. One step would so hide every fault
beside it, which is why the results and the inner ops are also judged alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import ScanOp
from gradsmith.tools.check import pictures
from gradsmith.tools.check.faults import comparing, conduct, extremes, gradients, surrogates
from gradsmith.tools.check.findings import Findings
from gradsmith.tools.check.opening import Bench, Reference
from gradsmith.tools.check.parts import nesting, sampling
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.rule_calls import Part, kind_of, rule_calls_of
from gradsmith.tools.check.runs import Failure, has_gradient, weights
from gradsmith.tools.check.subject import Subject

# How many parts and results of a subject are judged alone, and how many levels of parts within parts.
_MOST_PARTS, _MOST_RESULTS, _DEEPEST = 8, 4, 4


class FirstOrder:
    """The check of one subject's gradients. `called` holds the ops that it calls."""

    def __init__(
        self, probes: Probes, called: Sequence[Part], bench: Bench, findings: Findings, depth: int = 0
    ):
        self.subject, self.findings, self._probes = probes.subject, findings, probes
        self._called, self._bench, self._depth = called, bench, depth

    def check_whole(self) -> None:
        self._judge(self._probes, self.findings)

    def check_results(self, reference: Reference | None = None) -> list[pictures.Picture]:
        """Uses each of several results alone, and returns pictures of the faults that this shows."""
        subject, drawn = self.subject, list[pictures.Picture]()
        run = subject.run(subject.example, weights)
        live = [i for i, name in enumerate(run.dtypes) if has_gradient(name) and i not in run.seen.constant]
        for index in live[:_MOST_RESULTS] if len(run.dtypes) > 1 else ():
            alone = replace(subject, result=index)
            if isinstance(outcome := alone.outcome(alone.example, weights), Failure):
                how = f" when only result {index} is used"
                conduct.report_failure(alone, alone.example, outcome, self.findings, how)
            else:
                drawn += self._check_result(Probes(alone), reference)
        return drawn

    def check_parts(self) -> None:
        """Reports the faults of the inner ops, if a surrogate may have hidden them."""
        findings = self.findings
        if not findings.has_any("surrogate") or findings.has_any("wrong-grad") or self._is_a_wrapper():
            return
        hidden = [code for code in ("wrong-grad", "opposes-value") if not findings.has_any(code)]
        for part in self._judged_parts:
            for (code, about), finding in part.findings.found.items():
                if code in hidden:
                    findings.adopt(finding, (part, about), f"In `{part.subject.name}`")

    def _judge(self, probes: Probes, findings: Findings) -> None:
        gradients.check_first_order(probes, lambda: self._inside, findings)
        surrogates.check_direction(probes, findings)

    def _check_result(self, probes: Probes, reference: Reference | None) -> Iterator[pictures.Picture]:
        whole, own, index = self.findings, Findings(self.findings.ignored), probes.subject.result
        if whole.has_any("surrogate"):
            # Other code may detach a result on purpose, as a codebook's loss does. Its parts are judged.
            is_judged = self._has_own_rule and not isinstance(self.subject.opened.op, ScanOp)
        else:
            # An elementwise result can be tried at far more points than the whole.
            is_judged = probes.wide is not None
        # A result such as a quantiser's scale may pass no gradient at all.
        if is_judged and any(np.any(one) for _, run in probes.runs for one in run.gradients.values()):
            self._judge(probes, own)
            if probes.wide is not None:
                extremes.check_finite(probes, own)
        if reference and probes.wide and not whole.has_any("value-mismatch", "grad-mismatch"):
            beside = reference._replace(subject=replace(reference.subject, result=index))
            comparing.check_against(probes, beside, own)
        whole.compared += own.compared
        count = len(whole.found)
        for (code, about), finding in own.found.items():
            # A parameter need not get a gradient through every result.
            is_fault = finding.severity != "note" and code not in ("bypassed-rule", "zero-grad", *own.ignored)
            if is_fault and not whole.has("ignores-grad", about):
                whole.adopt(finding, about, f"With only result {index} used")
        for picture in pictures.of(probes, own) if len(whole.found) > count else ():
            yield picture._replace(title=f"{picture.title}, for result {index}")

    @property
    def _has_own_rule(self) -> bool:
        opened = self.subject.opened
        return opened.rule is not None or self.subject.adapter.has_rule(opened.call)

    @cached_property
    def _contents(self) -> nesting.Contents:
        return nesting.contents_of(self.subject, self._bench)

    @cached_property
    def _parts(self) -> list[Subject]:
        """The ops inside the subject, on their real arguments."""
        found = []
        called = list({kind_of(part.call.op): part for part in self._called}.values())
        if self._has_own_rule or self.subject.opened.op:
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
        given, passed = (one.slots[one.data or 0].example for one in pair)
        ours, theirs = (one.attempt(one.example) for one in pair)
        if ours is None or theirs is None or len(ours.shapes) > 1:
            return False
        return np.array_equal(given, passed) and np.array_equal(ours.values, theirs.values)

    @cached_property
    def _judged_parts(self) -> list["FirstOrder"]:
        judged = []
        for whole in self._parts:
            sample = sampling.smaller(whole)
            if sample.attempt(sample.example, weights):
                called = list(rule_calls_of(sample).parts.values())
                part = FirstOrder(Probes(sample), called, self._bench, Findings(()), self._depth + 1)
                part.check_whole()
                part.check_results()
                part.check_parts()
                if sample is not whole:
                    gradients.check_real_size(Probes(whole), part.findings)
                judged.append(part)
        return judged

    @cached_property
    def _inside(self) -> gradients.Inside:
        parts, shaper = self._judged_parts, self._contents.shaper
        names = [part.subject.name for part in parts if part.findings.has_any("surrogate")]
        reason = f"through the surrogate of `{names[0]}`" if names else ""
        is_wrong = any(part.findings.has_any("wrong-grad") for part in parts)
        return gradients.Inside(is_wrong, f"on purpose, through `gs.{shaper}`" if shaper else reason)
