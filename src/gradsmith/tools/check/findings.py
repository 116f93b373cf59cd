"""The codes that `gs.check` reports, and how a finding words its input."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.check.runs import Probe
from gradsmith.tools.check.source import SourceLine
from gradsmith.tools.check.subject import SlotRef, Subject
from gradsmith.tools.report import SEVERITIES, Finding, Severity
from gradsmith.tools.report.finding import codes_to_ignore

CODES: dict[str, Severity] = {
    "mutates-grad": "error",
    "mutates-input": "error",
    "ignores-grad": "error",
    "wrong-grad": "error",
    "nonfinite-grad": "error",
    "grad-count": "error",
    "missing-apply": "error",
    "crash": "error",
    "bypassed-rule": "error",
    "shared-state": "error",
    "value-mismatch": "error",
    "grad-mismatch": "error",
    "wrong-second-order": "warning",
    "unreduced-grad": "warning",
    "dtype-changed": "warning",
    "leaks-memory": "warning",
    "zero-grad": "warning",
    "nonfinite-value": "warning",
    "opposes-value": "warning",
    "late-parameter": "warning",
    "surrogate": "note",
    "unsupported": "note",
    "incomplete": "note",
}
# A tensor with no more elements than this is shown in full.
_SHOWN_IN_FULL = 8


class Spot(NamedTuple):
    """One element of a probe, which a finding is about."""

    probe: Probe
    slot: int
    element: int


class Findings:
    """The findings of one check so far, each under its code and the thing that it is about."""

    def __init__(self, ignore: Iterable[str], tool: str = "`gs.check`"):
        self.ignored = codes_to_ignore(ignore, CODES, tool)
        self.found: dict[tuple[str, object], Finding] = {}
        # By slot: at how many points finite differences gave a verdict.
        self.compared: Counter[int] = Counter()
        # By the slot and the code of a finding, for the pictures.
        self.spots: dict[tuple[int, str], Spot] = {}
        # The slots along which the value is flat or jumps, and the rule is a surrogate.
        self.stepped: set[int] = set()

    def add(
        self,
        code: str,
        where: SourceLine | str,
        message: str,
        fix: str,
        *,
        about: object = None,
        at: Spot | None = None,
    ) -> None:
        """Keeps the first finding of each code `about` each thing."""
        if isinstance(where, SourceLine) and where.text:
            message = f"{message}\nLine {where.number}: {where.text}"
        self.found.setdefault((code, about), Finding(code, CODES[code], str(where), message, fix))
        if at is not None and code not in self.ignored:
            self.spots.setdefault((at.slot, code), at)

    def withdraw(self, code: str, slot: int) -> Finding:
        del self.spots[slot, code]
        return self.found.pop((code, slot))

    def adopt(self, finding: Finding, about: object, preface: str) -> None:
        """Takes over a finding about one part or one result of the subject."""
        self.found.setdefault(
            (finding.code, about), replace(finding, message=f"{preface}: {finding.message}")
        )

    def has_any(self, *codes: str) -> bool:
        return any(code in codes for code, _ in self.found)

    def kept(self) -> list[Finding]:
        """The findings that are not ignored, the worst first."""
        kept = [finding for finding in self.found.values() if finding.code not in self.ignored]
        return sorted(kept, key=lambda finding: SEVERITIES.index(finding.severity))

    def has(self, code: str, about: object = None) -> bool:
        return (code, about) in self.found


def cause_of(finding: Finding) -> Hashable:
    """The key under which findings of one code are shown as one entry.

    One line may be wrong for many inputs, but what it does not support has many causes.
    """
    return finding.where, finding.fix, finding.message if finding.code == "unsupported" else None


def number(value: Any) -> str:
    return f"{float(value):.7g}"


def digits(values: Array) -> Array:
    """How many significant digits each value needs to come back as the same float32, up to 7."""
    size = np.floor(np.log10(np.abs(np.where(np.isfinite(values) & (values != 0), values, 1))))
    needed = np.full(values.shape, 7)
    for count in range(6, 0, -1):
        unit = 10.0 ** (size + 1 - count)
        needed[(np.rint(values / unit) * unit).astype(np.float32) == values.astype(np.float32)] = count
    return needed


def simplest(failing: Array, values: Array) -> int:
    """The flat index of the failing element that is easiest to read: few digits, and near 1 or 0."""
    (indices,) = np.nonzero(failing.ravel())
    failed = values.ravel()[indices]
    distance = np.abs(np.log10(np.abs(np.where(failed == 0, 1, failed))))
    return int(indices[np.argmin(digits(failed) + distance + 0.01 * np.signbit(failed))])


def shown(subject: Subject, probe: Probe, slot: int | None = None, index: int = 0) -> str:
    """Words for the input that fails. For an elementwise op, only for the elements at the flat `index`."""
    is_one_case = slot in probe.wide
    parts = []
    for position, given in enumerate(subject.slots):
        values = subject.exact(probe, position)
        if is_one_case and position in probe.wide:
            parts.append(f"{given.name} = {number(values.flat[index])}")
        elif position == slot and values.size > _SHOWN_IN_FULL:
            where = ", ".join(map(str, np.unravel_index(index, values.shape)))
            parts.append(f"{given.name}[{where}] = {number(values.flat[index])} of shape {values.shape}")
        elif position == slot or not given.is_state or (values.size == 1 and len(subject.slots) < 6):
            parts.append(f"{given.name} {_in_full(values)}")
    parts += [f"{name} = {text}" for name, text in plain_arguments(subject).items()]
    return ", ".join(parts) + (f" in {probe.dtype}" if probe.dtype in ("float16", "bfloat16") else "")


def located(subject: Subject, probe: Probe, slot: int, index: int, dy: str = "") -> str:
    """The start of a sentence about one element of a gradient."""
    at = shown(subject, probe, slot, index) + (f" and {dy}" if dy else "")
    return f"At {at}, the gradient of {element(subject, probe, slot, index)}"


def element(subject: Subject, probe: Probe, slot: int, index: int) -> str:
    """The name of the element of a slot that a finding is about."""
    name, shape = subject.slots[slot].name, probe.arrays[slot].shape
    if slot in probe.wide or probe.arrays[slot].size == 1:
        return f"`{name}`"
    return f"`{name}[{', '.join(map(str, np.unravel_index(index, shape)))}]`"


def _in_full(values: Array) -> str:
    if values.size > _SHOWN_IN_FULL:
        same = values.min() == values.max()
        span = f"all {number(values.min())}" if same else f"from {values.min():.3g} to {values.max():.3g}"
        return f"of shape {values.shape}, {span}"
    text = np.array2string(values, separator=", ", formatter={"all": number})
    return "= " + " ".join(text.split())


def plain_arguments(subject: Subject) -> dict[str, str]:
    named = {**dict(zip(subject.names, subject.args, strict=True)), **subject.kwargs}
    return {
        name: repr(value) if value is None or isinstance(value, int | float | str) else type(value).__name__
        for name, value in named.items()
        if not isinstance(value, SlotRef | list | tuple | dict)
    }
