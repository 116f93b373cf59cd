"""The report of `gs.fuse`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from gradsmith.adapters.undo import uninterrupted
from gradsmith.errors import GradsmithError
from gradsmith.tools.fuse.forward import FusedForward
from gradsmith.tools.fuse.trials import Times
from gradsmith.tools.model.tree import label
from gradsmith.tools.report import Report
from gradsmith.tools.report.finding import listed
from gradsmith.tools.report.layout import Table, figure


class FusedModule(NamedTuple):
    name: str
    kind: str
    times: Times
    forward: FusedForward


class LeftAlone(NamedTuple):
    name: str
    kind: str
    reason: str


class FuseReport(Report):
    """What was fused with the gain, and why the other modules were not. `names` lists the fused ones."""

    findings = ()

    def __init__(self, model: str, fused: Sequence[FusedModule], left: Sequence[LeftAlone]):
        self._model, self._fused, self._left = model, fused, left
        self.names = [one.name for one in fused]

    def undo(self) -> None:
        """Gives each fused module its own forward back."""
        with uninterrupted():
            for one in self._fused:
                one.forward.remove()

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Explains `model = gs.fuse(model, x)`, which is how `torch.compile` is used."""
        raise GradsmithError(
            "`gs.fuse` returns a report, which cannot be called.\n"
            "It has changed the model in place, so go on calling the model that you gave it."
        )

    def _title(self) -> str:
        return f"gs.fuse of {self._model}"

    def _summary(self) -> str:
        return f"{len(self._fused)} fused, {len(self._left)} left alone"

    def _tables(self) -> Sequence[Table]:
        fused = [
            [label(name), kind, figure(own * 1e3), figure(ours * 1e3), f"{own / ours:.1f}x"]
            for name, kind, (own, ours), _ in self._fused
        ]
        alike = defaultdict(list)
        for one in self._left:
            alike[one.reason].append(one)
        left = [
            [
                listed([label(one.name) for one in group], 2),
                listed(list(dict.fromkeys(one.kind for one in group)), 2),
                f"It {reason}.",
            ]
            for reason, group in alike.items()
        ]
        tables = [
            Table(
                "Fused: one forward and backward", ["module", "class", "own ms", "fused ms", "gain"], fused, 2
            ),
            Table("Left alone", ["module", "class", "why"], left, 3),
        ]
        return [table for table in tables if table.rows]

    def _data(self) -> dict[str, Any]:
        return {
            "fused": [{"name": one.name, "kind": one.kind, **one.times._asdict()} for one in self._fused],
            "left_alone": [one._asdict() for one in self._left],
        }
