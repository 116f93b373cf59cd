"""The report that `gs.check` returns."""

from collections.abc import Hashable, Sequence
from typing import Any

from gradsmith.tools.check.findings import cause_of, plain_arguments
from gradsmith.tools.check.phases import Examination
from gradsmith.tools.report import Finding, Report
from gradsmith.tools.report.layout import Figure, Table


class CheckReport(Report):
    """The report of what `gs.check` found, and what it ran the subject on."""

    def __init__(self, examination: Examination):
        subject, findings = examination.subject, examination.findings
        self.findings, self._pictures = findings.kept(), examination.pictures
        self._name = subject.name
        self._call = f"{subject.framework}, {'made-up' if subject.is_guessed else 'given'} examples"
        self._inputs: list[dict[str, Any]] = [
            {"name": slot.name, "dtype": slot.dtype, "shape": list(slot.example.shape)}
            | {"compared": findings.compared[position] if slot.wanted else None}
            for position, slot in enumerate(subject.slots)
        ]
        self._others = plain_arguments(subject)

    def _title(self) -> str:
        return f"Check of {self._name}"

    def _cause(self, finding: Finding) -> Hashable:
        return cause_of(finding)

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

    def _figures(self) -> Sequence[Figure]:
        return [picture.figure() for picture in self._pictures]

    def _data(self) -> dict[str, Any]:
        return {"inputs": self._inputs, "arguments": self._others}
