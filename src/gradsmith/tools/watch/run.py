"""The report that `gs.watch` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from gradsmith.adapters import Watcher
from gradsmith.adapters.undo import SureExit, Undo
from gradsmith.errors import GradsmithError
from gradsmith.tools.model.tree import Tree, label
from gradsmith.tools.report import Finding, Report
from gradsmith.tools.report.layout import Figure, Table
from gradsmith.tools.watch import charts, health, silence, tables
from gradsmith.tools.watch.journal import (
    Event,
    Journal,
    Options,
    ParameterStatistics,
    TrainingStep,
    WatchedCall,
)
from gradsmith.tools.watch.statistics import Statistics, as_data, size_of
from gradsmith.tools.watch.tracker import Tracker

_TENSORS = ("inputs", "outputs", "output_grads", "input_grads")


class WatchedRun(Report):
    """A report that watches while it is entered, and may be entered again. Read it at any time."""

    def __init__(self, tree: Tree[Watcher], options: Options):
        self._tree = tree
        self._journal = Journal(options)
        self._tracker = Tracker(tree, self._journal)
        self._undo = Undo()
        self._logged = (0, 0)

    @property
    def _is_open(self) -> bool:
        return self._undo._is_open

    def __enter__(self) -> "WatchedRun":
        if self._is_open:
            raise GradsmithError("This run is already watching.\nEnter it again only after it has ended.")
        try:
            self._tracker.start(self._undo)
        except BaseException:
            self._undo.close()
            raise
        return self

    @SureExit
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._undo.close()
        if isinstance(error, Exception) and (better := self._tree.adapter.better_error(error)):
            raise better from error

    @property
    def calls(self) -> list[WatchedCall]:
        """Each call of each module, in the order in which they began."""
        return [call for step in self._journal.steps for call in step.calls]

    @property
    def events(self) -> list[Event]:
        """Each firing of a hook, in order."""
        return [event for step in self._journal.steps for event in step.events]

    @property
    def parameters(self) -> dict[str, ParameterStatistics]:
        """Each parameter's statistics as the last watched step used it, and its `grad`'s."""
        return {
            name: ParameterStatistics(
                **{one.name: getattr(figures, one.name) for one in fields(Statistics)},
                grad=self._journal.grads.get(name),
            )
            for name, figures in self._journal.values.items()
        }

    @property
    def findings(self) -> list[Finding]:  # type: ignore[override]
        found = dict(self._journal.findings)
        unfinished = health.of_step(self._journal.steps[-1]) if self._is_open and self._journal.steps else ()
        for finding in (*unfinished, *health.of_run(self._journal, self._tree)):
            found.setdefault((finding.code, finding.severity, finding.where), finding)
        findings = list(found.values())
        findings += silence.of_run(self._journal, findings)
        return [finding for finding in findings if finding.code not in self._journal.options.ignored]

    def log(self, writer: Any, step: int) -> None:
        """Sends the last watched step to a TensorBoard `SummaryWriter`, unless it has been sent already."""
        if not hasattr(writer, "add_scalar"):
            raise GradsmithError(
                f"`log` needs a writer with `add_scalar`, and got a `{type(writer).__name__}`.\n"
                f"Pass a `SummaryWriter`, from `torch.utils.tensorboard` or tensorboardX."
            )
        latest = self._journal.latest()
        if self._logged == (latest.number, len(latest.events)):
            return
        self._logged = latest.number, len(latest.events)
        for tag, value in self._scalars(latest):
            writer.add_scalar(tag, value, step)
        for name, figures in latest.grads.items():
            if figures.histogram and hasattr(writer, "add_histogram_raw"):
                writer.add_histogram_raw(f"parameter_grad/{name}", global_step=step, **_buckets(figures))

    def _scalars(self, step: TrainingStep) -> Iterator[tuple[str, float]]:
        for name, calls in health.calls_by_module(step.calls).items():
            row = tables.summary(calls)
            for tag in ("output_std", "grad_norm", "blocked", "saved_bytes"):
                if (value := getattr(row, tag)) is not None:
                    yield f"{tag}/{label(name)}", value
        for name, figures in self._journal.values.items():
            yield f"parameter_norm/{name}", figures.norm
        for name, figures in step.grads.items():
            yield f"parameter_grad_norm/{name}", tables.norm_of([figures])

    def _title(self) -> str:
        return f"gs.watch of {type(self._tree.model).__name__}"

    def _tables(self) -> Sequence[Table]:
        return tables.of_journal(self._journal)

    def _figures(self) -> Sequence[Figure]:
        return charts.of_journal(self._journal)

    def _data(self) -> dict[str, Any]:
        journal = self._journal
        return {
            "calls": [_call_data(call, step) for step in journal.steps for call in step.calls],
            "parameters": {
                name: {**as_data(one), "grad": one.grad and as_data(one.grad)}
                for name, one in self.parameters.items()
            },
            "modules": [
                {"name": name, "type": one.type, "training": one.training}
                for name, one in journal.modules.items()
            ],
            "tensors": [member._asdict() for member in journal.members],
            "events": [event._asdict() for event in self.events],
        }


def _call_data(call: WatchedCall, step: TrainingStep) -> dict[str, Any]:
    tensors = {key: {path: as_data(one) for path, one in getattr(call, key).items()} for key in _TENSORS}
    return {
        "name": call.name,
        "step": step.number,
        **tensors,
        "blocked": call.blocked,
        "saved_bytes": call.saved_bytes,
    }


def _buckets(figures: Statistics) -> dict[str, Any]:
    size, bins = size_of(figures) - figures.nonfinite, len(figures.histogram)
    return {
        "min": figures.min,
        "max": figures.max,
        "num": size,
        "sum": figures.mean * size,
        "sum_squares": figures.norm * figures.norm,
        "bucket_limits": [figures.min + (figures.max - figures.min) * (i + 1) / bins for i in range(bins)],
        "bucket_counts": list(figures.histogram),
    }
