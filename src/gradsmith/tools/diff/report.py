"""The reports that `gs.diff` and `gs.convert` return."""

from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gradsmith.tools.diff import causes
from gradsmith.tools.diff.causes import Caused
from gradsmith.tools.model.tree import label
from gradsmith.tools.record.content import Content
from gradsmith.tools.report import Finding, Report
from gradsmith.tools.report.layout import Outline, Table, figure

# A longer table would push the findings off the screen, so only the page has it.
_MOST_ROWS = 40


@dataclass(frozen=True)
class ComparedCall:
    """One compared call, with its largest errors. An error is None where there was nothing to compare."""

    name: str
    ok: bool
    forward: float | None = None
    input_grad: float | None = None
    parameter_grad: float | None = None


class ByCause(Report):
    """A report that shows one entry for each cause. `findings` has one for each place."""

    def __init__(self, title: str, found: Sequence[Caused], remark: str):
        self._heading, self._found, self._remark = title, found, remark
        self.findings = [one.finding for one in found]
        # What is wrong with a weight comes before what follows from that.
        self._groups = causes.grouped(sorted(found, key=lambda one: "weight" not in one.finding.code))

    def with_more(self, found: Sequence[Caused], remark: str) -> "ByCause":
        return ByCause(self._heading, [*self._found, *found], self._remark + remark)

    def _title(self) -> str:
        return self._heading

    def _shown(self) -> Sequence[Finding]:
        return causes.entries(self._groups)

    def _cause(self, finding: Finding) -> Hashable:
        """What is shown has been grouped already."""
        return id(finding)

    def _summary(self) -> str:
        return super()._summary() + self._remark

    def _outline(self, with_figures: bool = True) -> Outline:
        return super()._outline(with_figures)._replace(is_grouped=True)

    def _data(self) -> dict[str, Any]:
        places = {id(finding): place for place, finding in enumerate(self.findings)}
        return {"causes": [[places[id(finding)] for finding in group] for group in self._groups]}


class Comparison(ByCause):
    """A port's report. `layers` are in the order in which calls returned; `skipped` were left out."""

    def __init__(
        self, title: str, found: Sequence[Caused], layers: list[ComparedCall], skipped: list[str], lend: bool
    ):
        self.layers, self.skipped = layers, skipped
        first = "" if self.first is None else f", first at {label(self.first)}"
        weights = "the reference's" if lend else "its own"
        super().__init__(title, found, f"{first}; {len(layers)} calls compared, on {weights} weights")

    @property
    def first(self) -> str | None:
        """The name of the earliest faulty call to return, or None. That of the model itself is empty."""
        return next((layer.name for layer in self.layers if not layer.ok), None)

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
        return [Table("Largest relative errors", columns, rows, 2, in_terminal=len(rows) <= _MOST_ROWS)]

    def _data(self) -> dict[str, Any]:
        return {
            **super()._data(),
            "first": self.first,
            "layers": [asdict(layer) for layer in self.layers],
            "skipped": self.skipped,
        }


def old_recording(content: Content) -> list[Caused]:
    message = (
        "This recording has version 1. It lacks the noise, so random layers are compared only by their "
        "spread. It also lacks the updates to buffers, which buffers are not saved, and the layers' settings."
    )
    finding = Finding("old-recording", "note", label(""), message, "Record it again to compare those too.")
    return [Caused(finding, finding.code)] * (content.version == 1)


def _worst(calls: list[ComparedCall], kind: str) -> str:
    errors = [error for layer in calls if (error := getattr(layer, kind)) is not None]
    return figure(max(errors, default=None))
