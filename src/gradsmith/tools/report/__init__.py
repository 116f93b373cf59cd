"""The report that every tool returns: a list of findings, which prints, renders and saves."""

import json
import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from typing import Any

from gradsmith.errors import GradsmithError
from gradsmith.tools import files
from gradsmith.tools.report import page, terminal
from gradsmith.tools.report.finding import SEVERITIES, Finding, Severity, entries
from gradsmith.tools.report.layout import Figure, Outline, Table

__all__ = ["SEVERITIES", "Finding", "Report", "Severity"]


class _NotOk(GradsmithError, AssertionError):
    """The error that `assert_ok` raises."""


class Report:
    """A tool's result. A subclass gives `findings` and `_title`, and may add tables, figures and data."""

    findings: Sequence[Finding]

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return not self._failures(strict=False)

    def assert_ok(self, strict: bool = False) -> None:
        """Raises an AssertionError that lists the errors, and with `strict` the warnings too."""
        if failures := self._failures(strict):
            raise _NotOk("\n".join([f"{self._title()}: {self._summary()}", *map(str, failures)]))

    def save(self, path: files.PathLike) -> None:
        """Writes the report as `.json`, or as one `.html` page that needs no other file."""
        path = files.as_path(path, "`save`")
        suffix = path.suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise GradsmithError(
                f"A report cannot be saved as `{path}`.\nEnd the name in `.html` or `.json`."
            )
        text = self._json() if suffix == ".json" else page.render("document.html", report=self._outline())
        files.write_text(path, text)

    def _title(self) -> str:
        raise NotImplementedError

    def _shown(self) -> Sequence[Finding]:
        """The findings as people see them."""
        return self.findings

    def _tables(self) -> Sequence[Table]:
        return ()

    def _figures(self) -> Sequence[Figure]:
        return ()

    def _cause(self, finding: Finding) -> Hashable:
        """The key under which findings of one code are shown as one entry."""
        return finding.message, finding.fix

    def _data(self) -> dict[str, Any]:
        """What the JSON form holds besides the findings."""
        return {}

    def _failures(self, strict: bool) -> list[Finding]:
        return [finding for finding in self._shown() if finding.severity in SEVERITIES[: 1 + strict]]

    def _summary(self) -> str:
        severities = [finding.severity for finding in self._shown()]
        counts = {name: severities.count(name) for name in SEVERITIES if name in severities}
        return ", ".join(f"{n} {name}{'s' * (n > 1)}" for name, n in counts.items()) or "no findings"

    def _json(self) -> str:
        findings = [asdict(finding) for finding in self.findings]
        data = {"title": self._title(), "ok": self.ok, "findings": findings, **self._data()}
        return json.dumps(_strict_json(data), indent=1, allow_nan=False) + "\n"

    def _outline(self, with_figures: bool = True) -> Outline:
        findings = sorted(self._shown(), key=lambda finding: SEVERITIES.index(finding.severity))
        figures = self._figures() if with_figures else ()
        return Outline(
            self._title(), self._summary(), entries(findings, self._cause), figures, self._tables()
        )

    def __rich__(self) -> Any:
        return terminal.renderable(self._outline(with_figures=False))

    def __str__(self) -> str:
        return terminal.plain(self.__rich__())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return str(page.render("report.html", report=self._outline()))


def _strict_json(value: Any) -> Any:
    """The value with NaN and infinity, which JSON lacks, as the strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
