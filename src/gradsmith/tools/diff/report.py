"""The report that `gs.diff` returns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gradsmith.tools.model.tree import label
from gradsmith.tools.report import Finding, Report
from gradsmith.tools.report.layout import Table, figure


@dataclass(frozen=True)
class ComparedCall:
    """One compared call, with its largest errors. An error is None where there was nothing to compare."""

    name: str
    ok: bool
    forward: float | None = None
    input_grad: float | None = None
    parameter_grad: float | None = None


class Comparison(Report):
    """A port's report. `layers` are in the order in which calls returned; `skipped` were left out."""

    def __init__(self, title: str, findings: list[Finding], layers: list[ComparedCall], skipped: list[str]):
        self._heading = title
        self.findings, self.layers, self.skipped = findings, layers, skipped

    @property
    def first(self) -> str | None:
        """The name of the earliest faulty call to return, or None. That of the model itself is empty."""
        return next((layer.name for layer in self.layers if not layer.ok), None)

    def _title(self) -> str:
        return self._heading

    def _summary(self) -> str:
        first = "" if self.first is None else f", first at {label(self.first)}"
        return f"{super()._summary()}{first}; {len(self.layers)} calls compared"

    def _tables(self) -> Sequence[Table]:
        by_name: dict[str, list[ComparedCall]] = {}
        for layer in self.layers:
            by_name.setdefault(layer.name, []).append(layer)
        rows = [
            [
                label(name),
                "ok" if all(layer.ok for layer in calls) else "FAULT",
                str(len(calls)),
                *(_worst(calls, kind) for kind in ("forward", "input_grad", "parameter_grad")),
            ]
            for name, calls in by_name.items()
        ]
        rows += [[label(name), "skipped", "", "", "", ""] for name in self.skipped]
        columns = ("layer", "verdict", "calls", "forward", "input grad", "parameter grad")
        return [Table("Largest relative errors", columns, rows, text_columns=2)]

    def _data(self) -> dict[str, Any]:
        return {
            "first": self.first,
            "layers": [asdict(layer) for layer in self.layers],
            "skipped": self.skipped,
        }


def _worst(calls: list[ComparedCall], kind: str) -> str:
    errors = [error for layer in calls if (error := getattr(layer, kind)) is not None]
    return figure(max(errors, default=None))
