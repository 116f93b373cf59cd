"""The codes that `gs.check` reports, how a finding words its input, and the report."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.errors import GradsmithError
from gradsmith.tools.check.runs import Probe
from gradsmith.tools.check.source import SourceLine
from gradsmith.tools.check.subject import SlotRef, Subject
from gradsmith.tools.report import SEVERITIES, Finding, Report, Severity
from gradsmith.tools.report.layout import Table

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
    "value-mismatch": "error",
    "grad-mismatch": "error",
    "wrong-second-order": "warning",
    "unreduced-grad": "warning",
    "dtype-changed": "warning",
    "leaks-memory": "warning",
    "zero-grad": "warning",
    "surrogate": "note",
    "unsupported": "note",
}
# A tensor with no more elements than this is shown in full.
_SHOWN_IN_FULL = 8


class Findings:
    def __init__(self, ignore: Iterable[str]):
        listed = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
        for code in listed:
            if not isinstance(code, str) or code not in CODES:
                close = difflib.get_close_matches(str(code), CODES, n=1)
                hint = f"Did you mean `{close[0]}`?" if close else f"The codes are {', '.join(CODES)}."
                raise GradsmithError(f"`ignore` has `{code}`, which is not a code of `gs.check`.\n{hint}")
        self.ignored = frozenset(listed)
        self.found: dict[tuple[str, object], Finding] = {}
        # By slot: at how many points finite differences gave a verdict.
        self.compared: Counter[int] = Counter()

    def add(
        self,
        code: str,
        where: SourceLine | str,
        message: str,
        fix: str,
        *,
        about: object = None,
        severity: Severity | None = None,
    ) -> None:
        """Keeps the first finding of each code `about` each thing."""
        if isinstance(where, SourceLine) and where.text:
            message = f"{message}\nLine {where.number}: {where.text}"
        self.found.setdefault((code, about), Finding(code, severity or CODES[code], str(where), message, fix))

    def has(self, code: str, about: object = None) -> bool:
        return (code, about) in self.found


class CheckReport(Report):
    """The report of what `gs.check` found, and what it ran the subject on."""

    def __init__(self, subject: Subject, findings: Findings):
        kept = [finding for finding in findings.found.values() if finding.code not in findings.ignored]
        self.findings = sorted(kept, key=lambda finding: SEVERITIES.index(finding.severity))
        self._name = subject.name
        self._call = f"{subject.framework}, {'made-up' if subject.is_guessed else 'given'} examples"
        self._inputs: list[dict[str, Any]] = [
            {"name": slot.name, "dtype": slot.dtype, "shape": list(slot.example.shape)}
            | {"compared": findings.compared[position] if slot.wanted else None}
            for position, slot in enumerate(subject.slots)
        ]
        self._others = _plain_arguments(subject)

    def _title(self) -> str:
        return f"Check of {self._name}"

    def _tables(self) -> Sequence[Table]:
        rows = [
            (
                one["name"],
                f"{one['dtype']} {tuple(one['shape'])}",
                "" if one["compared"] is None else str(one["compared"]),
            )
            for one in self._inputs
        ]
        rows += [(name, shown, "") for name, shown in self._others.items()]
        columns = ("Input", "Example", "Points compared with finite differences")
        return [Table(f"Inputs ({self._call})", columns, rows, text_columns=2)]

    def _data(self) -> dict[str, Any]:
        return {"inputs": self._inputs, "arguments": self._others}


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
    """The input that fails. For an elementwise op, that is only the elements at the flat `index`."""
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
    parts += [f"{name} = {text}" for name, text in _plain_arguments(subject).items()]
    return ", ".join(parts) + (f" in {probe.dtype}" if probe.dtype in ("float16", "bfloat16") else "")


def located(subject: Subject, probe: Probe, slot: int, index: int, dy: str = "") -> str:
    """How a sentence about one element of a gradient begins."""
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


def _plain_arguments(subject: Subject) -> dict[str, str]:
    named = {**dict(zip(subject.names, subject.args, strict=True)), **subject.kwargs}
    return {
        name: repr(value) if value is None or isinstance(value, int | float | str) else type(value).__name__
        for name, value in named.items()
        if not isinstance(value, SlotRef | list | tuple | dict)
    }
