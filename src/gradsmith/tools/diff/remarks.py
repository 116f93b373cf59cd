"""Remarks on a call that are no faults: what was left out, and where agreement says less than it seems to."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gradsmith.tools.diff.examiner import Outcome
from gradsmith.tools.diff.hints import Hint
from gradsmith.tools.model import nested
from gradsmith.tools.record.content import RecordedCall
from gradsmith.tools.record.trial import Trial
from gradsmith.tools.record.values import Opaque
from gradsmith.tools.record.verdict import TOLERANCES, ReadingVerdict
from gradsmith.tools.report import Severity

# By chance, few elements lie at a jump.
_SUSPICIOUS = 0.1
_OTHER_INPUTS = "If it should not be, record with other inputs, or with weights that have been trained."


class Remark(NamedTuple):
    """A finding without its place. Remarks of one code share a printed entry if their `cause` is equal."""

    code: str
    message: str
    fix: str = ""
    severity: Severity = "note"
    cause: Hashable = None


def of_signature(call: RecordedCall, trial: Trial) -> Iterator[Remark]:
    """The arguments and results that were left out."""
    if dropped := _quoted(trial.fit.dropped):
        yield Remark("unmatched-argument", f"The port does not take {dropped}, and ran without.")
    if absent := _quoted(trial.unreturned):
        message = f"The port does not return {absent}, from which the reference takes no gradient."
        yield Remark("unmatched-result", message)
    # Those of an inner call are tested through what its parent makes of them.
    for path, value in nested.leaves(call.result, Opaque).items() if call.parent is None else ():
        message = f"Its result `{path}` is a `{value.kind}`, which a recording cannot hold or compare."
        yield Remark("unmatched-result", message, "Record a wrapper that returns its tensors.")


def of_agreement(outcome: Outcome, setting: Hint) -> Iterator[Remark]:
    """The limits of an outcome without a fault. `setting` names the settings that differ all the same."""
    if setting.text:
        fix = "Other inputs, or the other mode, may show the difference."
        yield Remark("setting", f"The recorded values agree. {setting.text}", fix, cause=setting.cause)
    if outcome.spread:
        message = (
            "Its noise cannot be paired with the recorded draws, so it ran on its own. The spread of its "
            "values agrees, and gradient flows as in the reference."
        )
        yield Remark("unpaired-noise", message, "A small difference shows only in a large batch.")
    readings = [verdict.reading for verdict in outcome.verdicts]
    theirs = max((TOLERANCES.get(one.dtypes[0], 0) for one in readings), default=0)
    coarser = (
        (one, dtype) for one in readings for dtype in one.dtypes[1:2] if TOLERANCES.get(dtype, 0) > theirs > 0
    )
    for reading, dtype in coarser:
        message = (
            f"In the port {reading.what} is {dtype}, and in the reference {reading.dtypes[0]}, so errors of "
            f"up to {TOLERANCES[dtype]:g} passed."
        )
        yield Remark("coarse-dtype", message, "Prove the port in the reference's dtype first.")
    for verdict in outcome.verdicts:
        yield from _of_verdict(verdict)


def _of_verdict(verdict: ReadingVerdict) -> Iterator[Remark]:
    reading = verdict.reading
    if not reading.expected.size:
        return
    if reading.kind.endswith("grad") and not reading.expected.any():
        message = f"In the reference, {reading.what} is all zero, so the comparison says little."
        yield Remark("zero-grad", message, _OTHER_INPUTS)
    elif np.isnan(reading.expected).all():
        message = f"In the reference, {reading.what} is all NaN, so the comparison says little."
        yield Remark("nonfinite-value", message, _OTHER_INPUTS)
    elif verdict.excused:
        message = (
            f"{verdict.excused:,} of the {reading.actual.size:,} elements of {reading.what} differ, "
            f"but are within rounding of a jump or of a sum that cancels."
        )
        if reading.kind in ("forward", "input-grad") and verdict.excused > _SUSPICIOUS * reading.actual.size:
            yield Remark(
                "excused", message, "So many suggest another convention at ties, such as > for >=.", "warning"
            )
        else:
            yield Remark("excused", message)


def _quoted(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)
