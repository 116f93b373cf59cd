"""The charts of a run's page, which show its last step."""

import math
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from gradsmith.tools.model.tree import label
from gradsmith.tools.report import chart, page
from gradsmith.tools.report.chart import Series
from gradsmith.tools.report.layout import Figure, figure
from gradsmith.tools.watch import health, tables
from gradsmith.tools.watch.journal import Journal, WatchedCall
from gradsmith.tools.watch.statistics import Statistics, size_of

_MOST_BARS, _MOST_HISTOGRAMS, _MOST_TIMED = 10, 400, 8
# A module that is called this often in one step is taken to run over time.
_REUSED = 4
_SMALL = (520, 140)


def of_journal(journal: Journal) -> list[Figure]:
    called = health.calls_by_module(journal.latest().calls)
    by_module = {_title(name, journal): calls for name, calls in called.items()}
    layers = {name: calls for name, calls in by_module.items() if any(call._is_layer for call in calls)}
    memory, histograms = _memory(by_module), _histograms(layers, journal)
    parts = {
        "Gradient norm by depth": _depth(layers) or _depth(by_module),
        "Over time": _time(layers),
        "Saved for backward, by module": memory and page.render("watch_memory.html", **memory),
        "Histograms": histograms and page.render("watch_histograms.html", **histograms),
    }
    return [Figure(title, markup) for title, markup in parts.items() if isinstance(markup, Markup)]


def _title(name: str, journal: Journal) -> str:
    """A module's name in a chart. A bare number, as in a Sequential, would read as a figure."""
    about = journal.modules.get(name)
    return f"{name} ({about.kind})" if about and name.isdigit() else label(name)


def _depth(by_module: Mapping[str, list[WatchedCall]]) -> Markup | None:
    norms = {name: tables.summary(calls).grad_norm for name, calls in by_module.items()}
    shown = {name: norm for name, norm in norms.items() if norm is not None}
    if not shown:
        return None
    hints = [f"{name}: {figure(norm)}" for name, norm in shown.items()]
    series = Series("norm", range(len(shown)), list(shown.values()), "gradient", hints)
    caption = (
        "Each dot is an innermost module, in the order of their first calls. Its height is the norm of the "
        "gradient at its result, over all its calls. Point at a dot for its name. Red is not finite, and "
        "amber is zero."
    )
    return chart.row([chart.lines("", [series], (1120, 260), is_log=True, names=list(shown))], caption)


def _time(by_module: Mapping[str, list[WatchedCall]]) -> Markup | None:
    timed = [name for name, calls in by_module.items() if calls[0]._means or len(calls) >= _REUSED]
    # Spikes first, since those are what one looks for.
    rates = {name for name in timed if all(map(_is_spikes, by_module[name]))}
    chosen = sorted(timed, key=lambda name: name not in rates)[:_MOST_TIMED]
    charts = []
    for name in (name for name in timed if name in chosen):
        means, norms = list[float](), dict[int, float]()
        for call in by_module[name]:
            norm = [tables.norm_of(call.output_grads.values())] if call.output_grads else []
            norms.update(enumerate(call._norms if call._means else norm, len(means)))
            first = next(iter(call.outputs.values()), None)
            means += call._means or [math.nan if first is None or first.nonfinite else first.mean]
        title = f"{name}: {'firing rate' if name in rates else 'mean output'}"
        charts.append(chart.lines(title, [Series("mean", range(len(means)), means)], _SMALL))
        gradient = Series("norm", list(norms), list(norms.values()), "gradient")
        charts.append(chart.lines(f"{name}: gradient norm", [gradient], _SMALL, is_log=True))
    caption = "The x axis counts the calls of a reused module, or the steps of a scan."
    caption += f" These are {_MOST_TIMED} of {len(timed)} modules." * (len(timed) > _MOST_TIMED)
    return chart.row(charts, caption) if charts else None


def _is_spikes(call: WatchedCall) -> bool:
    """Whether every element of the first result is 0 or 1."""
    if (figures := next(iter(call.outputs.values()), None)) is None:
        return False
    ones = size_of(figures) - figures.zeros
    return figures.max in (0, 1) and math.isclose(figures.mean * size_of(figures), ones, rel_tol=1e-4)


def _memory(by_module: Mapping[str, list[WatchedCall]]) -> dict[str, Any]:
    sizes = [(name, tables.summary(calls).saved_bytes or 0) for name, calls in by_module.items()]
    sizes = sorted((pair for pair in sizes if pair[1]), key=lambda pair: -pair[1])
    if not sizes:
        return {}
    bars = [(name, round(100 * size / sizes[0][1], 1), tables.size_text(size)) for name, size in sizes]
    rest = sizes[_MOST_BARS:]
    return {
        "bars": bars[:_MOST_BARS],
        "total": tables.size_text(sum(size for _, size in sizes)),
        "others": len(rest),
        "rest": tables.size_text(sum(size for _, size in rest)),
    }


def _histograms(by_module: Mapping[str, list[WatchedCall]], journal: Journal) -> dict[str, Any]:
    results = [
        (name, _bars(calls[-1].outputs.get(path)), _bars(calls[-1].output_grads.get(path)))
        for name, calls in by_module.items()
        for path in list(calls[-1].outputs)[:1]
    ]
    parameters = [(name, _bars(one), _bars(journal.grads.get(name))) for name, one in journal.values.items()]
    groups = [
        (title, rows[:_MOST_HISTOGRAMS], len(rows))
        for title, rows in (("Results", results), ("Parameters", parameters))
        if rows
    ]
    return {"groups": groups} if groups else {}


def _bars(figures: Statistics | None) -> dict[str, Any] | None:
    if figures is None:
        return None
    tallest = max(figures.histogram, default=1)
    # A bin that holds anything stays visible.
    heights = [count and max(1, round(24 * count / tallest)) for count in figures.histogram]
    return {
        "path": "".join(f"M{6 * index} 24v-{height}h5v{height}z" for index, height in enumerate(heights)),
        "low": figure(figures.min),
        "high": figure(figures.max),
        "nonfinite": figures.nonfinite,
    }
