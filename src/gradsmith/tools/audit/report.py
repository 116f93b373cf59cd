"""The report on several ops: those that a model calls, or that a file defines."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from gradsmith.tools.check.findings import Findings, cause_of
from gradsmith.tools.check.phases import Examination
from gradsmith.tools.check.pictures import Picture
from gradsmith.tools.report import SEVERITIES, Finding, Report
from gradsmith.tools.report.finding import listed
from gradsmith.tools.report.layout import Figure, Table


class AuditReport(Report):
    """The report of `gs.audit` and of `gradsmith check FILE`. `checked` names each op that was judged."""

    def __init__(self, title: str):
        self._heading = title
        self.findings: list[Finding] = []
        self.checked: list[str] = []
        self._ops: dict[str, dict[str, Any]] = {}
        self._pictures: dict[str, list[Picture]] = {}
        # One op is checked for several ways of calling it, which mostly find the same.
        self._known: set[tuple[str, str, str]] = set()

    def add(self, finding: Finding, op: object = None, users: Sequence[str] = ()) -> None:
        used = f", used by {listed([f'`{one}`' for one in users])}" if users else ""
        self.findings.append(replace(finding, message=f"`{op}`{used}: {finding.message}") if op else finding)
        self.findings.sort(key=lambda one: SEVERITIES.index(one.severity))

    def note(self, code: str, where: str, message: str, fix: str, asked: Findings) -> None:
        if code not in asked.ignored:
            self.add(Finding(code, "note", where, message, fix))

    def include(self, examination: Examination, users: Sequence[str] = ()) -> None:
        name, found = examination.subject.name, examination.findings.kept()
        new = [one for one in found if (name, one.code, one.where) not in self._known]
        self._known.update((name, one.code, one.where) for one in new)
        for finding in new:
            self.add(finding, name, users)
        if name not in self.checked:
            self.checked.append(name)
        entry = self._ops.setdefault(name, {"name": name, "modules": [], "compared": 0, "codes": []})
        entry["modules"] = list(dict.fromkeys([*entry["modules"], *users]))
        entry["compared"] += examination.findings.compared.total()
        faults = [one.code for one in new if one.severity != "note"]
        entry["codes"] = list(dict.fromkeys([*entry["codes"], *faults]))
        if faults or name not in self._pictures:
            self._pictures[name] = examination.pictures

    def leave_out(self, name: str, why: str) -> None:
        self._ops[name] = {"name": name, "modules": [], "compared": None, "codes": [why]}

    def _title(self) -> str:
        return self._heading

    def _cause(self, finding: Finding) -> Hashable:
        # Ops that are left out for one reason share an entry.
        return super()._cause(finding) if finding.code == "incomplete" else cause_of(finding)

    def _summary(self) -> str:
        return f"{super()._summary()}; {len(self.checked)} op{'s' * (len(self.checked) != 1)} checked"

    def _tables(self) -> Sequence[Table]:
        has_users = any(one["modules"] for one in self._ops.values())
        rows = [
            [
                one["name"],
                ", ".join(one["codes"]) or "no fault found",
                *[listed(one["modules"], 2)] * has_users,
                "" if one["compared"] is None else f"{one['compared']:,}",
            ]
            for one in self._ops.values()
        ]
        columns = ["op", "outcome", *["used by"] * has_users, "points compared"]
        return [Table("Ops", columns, rows, text_columns=len(columns) - 1, spare=["used by"] * has_users)]

    def _figures(self) -> Sequence[Figure]:
        names = sorted(self._pictures, key=lambda name: not self._ops[name]["codes"])
        return [picture.figure(f"`{name}`. ") for name in names for picture in self._pictures[name]]

    def _data(self) -> dict[str, Any]:
        return {"checked": self.checked, "ops": list(self._ops.values())}
