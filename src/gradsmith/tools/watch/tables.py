"""A run as tables. They show one step, with one row for each module however often it was called."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradsmith.tools.model.tree import label, parent_of
from gradsmith.tools.report.layout import Table, figure
from gradsmith.tools.watch import health
from gradsmith.tools.watch.journal import Journal, MemberInfo, ModuleInfo, TrainingStep, WatchedCall
from gradsmith.tools.watch.statistics import Statistics, size_of

_MOST_EVENTS = 300


class Summary(NamedTuple):
    """All the calls of one module. `output` is the first tensor that the last of them returned."""

    output: Statistics | None
    output_std: float | None
    grad_norm: float | None
    blocked: float | None
    saved_bytes: int | None


def summary(calls: list[WatchedCall]) -> Summary:
    output = next(iter(calls[-1].outputs.values()), None)
    gradients = [figures for call in calls for figures in call.output_grads.values()]
    saved = [call.saved_bytes for call in calls if call.saved_bytes is not None]
    return Summary(
        output,
        output.std if output else None,
        norm_of(gradients) if gradients else None,
        health.blocked_share(calls),
        sum(saved) if saved else None,
    )


def norm_of(tensors: Iterable[Statistics]) -> float:
    """Of all together, and NaN if any element is not finite."""
    return math.hypot(*(math.nan if figures.nonfinite else figures.norm for figures in tensors))


def size_text(size: float | None) -> str:
    if size is None:
        return ""
    power = min(int(math.log(size, 1024)), 3) if size else 0
    return f"{size / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def of_journal(journal: Journal) -> list[Table]:
    step = journal.latest()
    which = f", step {step.number}" if len(journal.steps) > 1 or step.number else ""
    by_module = health.calls_by_module(step.calls)
    return [
        Table(
            f"Modules{which}",
            ("module", "type", "mode", "calls", "output", "std", "grad norm", "blocked", "saved"),
            [_module_row(name, about, by_module.get(name, [])) for name, about in journal.modules.items()],
            text_columns=3,
            spare=("type", "output"),
        ),
        Table(
            "Parameters and buffers",
            ("name", "kind", "shape", "norm", "grad norm"),
            [_holding_row(member, journal) for member in journal.members],
            text_columns=2,
            spare=("shape", "norm"),
        ),
        Table(f"Hooks in order{which}", ("hook", "module", "grad mode"), list(_event_rows(step)), 3, False),
    ]


def _module_row(name: str, about: ModuleInfo, calls: list[WatchedCall]) -> list[str]:
    depth = name.count(".") + 1 if name else 0
    last = name.removeprefix(parent_of(name)).removeprefix(".")
    start = [" " * depth + label(last), about.kind, "train" if about.training else "eval"]
    if not calls:
        return [*start, *[""] * 6]
    row = summary(calls)
    return [
        *start,
        f"{len(calls):,}",
        _shape(row.output.shape) if row.output else "",
        _spread(row.output),
        figure(row.grad_norm),
        "" if row.blocked is None else f"{row.blocked:.0%}",
        size_text(row.saved_bytes),
    ]


def _spread(figures: Statistics | None) -> str:
    if figures is None or not size_of(figures):
        return ""
    return "/".join(sorted(figures._kinds, reverse=True)) or figure(figures.std)


def _holding_row(member: MemberInfo, journal: Journal) -> list[str]:
    name, *others = member.names
    if member.is_parameter:
        kind = "parameter" if member.trainable else "frozen"
    else:
        kind = "buffer" if member.persistent else "buffer, not persistent"
    norms = [journal.values.get(name), journal.grads.get(name)]
    return [
        name,
        f"{kind}, shared with {', '.join(others)}" if others else kind,
        _shape(member.shape),
        *("" if figures is None else figure(norm_of([figures])) for figures in norms),
    ]


def _event_rows(step: TrainingStep) -> Iterator[list[str]]:
    for event in step.events[:_MOST_EVENTS]:
        yield [event.hook, label(event.name), "on" if event.grad_enabled else "off"]
    if len(step.events) > _MOST_EVENTS:
        yield ["...", f"{len(step.events) - _MOST_EVENTS:,} more in `run.events`", ""]


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"
