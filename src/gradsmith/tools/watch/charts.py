"""Works out a run's charts. The templates `watch_*.html` draw them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradsmith.tools.model.tree import label
from gradsmith.tools.report import page
from gradsmith.tools.report.layout import Figure, figure
from gradsmith.tools.watch import health, tables
from gradsmith.tools.watch.journal import Journal, WatchedCall
from gradsmith.tools.watch.statistics import Statistics

# The plot's edges, in a picture of 960 by 250.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 944, 22, 200
_MOST_POINTS, _MOST_BARS, _MOST_HISTOGRAMS = 600, 10, 400


class _Point(NamedTuple):
    x: float
    y: float
    kind: str  # "finite", "zero" or "nonfinite"
    hint: str


def of_journal(journal: Journal) -> list[Figure]:
    calls = journal.latest().calls
    by_module = health.calls_by_module(calls)
    parts = [
        ("Gradient norm by depth", "depth", _depth(calls)),
        ("Saved for backward, by module", "memory", _memory(by_module)),
        ("Histograms", "histograms", _histograms(by_module, journal)),
    ]
    return [
        Figure(title, page.render(f"watch_{name}.html", **values)) for title, name, values in parts if values
    ]


def _depth(calls: list[WatchedCall]) -> dict[str, Any]:
    norms = [(call, tables.norm_of(call.output_grads.values())) for call in calls if call.output_grads]
    norms = [(call, norm) for call, norm in norms if call._is_leaf] or norms
    if not norms:
        return {}
    total = len(norms)
    if total > _MOST_POINTS:
        norms = [norms[index * (total - 1) // (_MOST_POINTS - 1)] for index in range(_MOST_POINTS)]
    powers = [math.log10(norm) for _, norm in norms if 0 < norm < math.inf] or [0.0]
    low = math.floor(min(powers))
    high = max(math.ceil(max(powers)), low + 1)

    def height(power: float) -> float:
        return round(_BOTTOM - (power - low) / (high - low) * (_BOTTOM - _TOP), 1)

    points = []
    for index, (call, norm) in enumerate(norms):
        x = round(_LEFT + (index + 0.5) / len(norms) * (_RIGHT - _LEFT), 1)
        hint = f"{label(call.name)}: {figure(norm)}"
        if 0 < norm < math.inf:
            points.append(_Point(x, height(math.log10(norm)), "finite", hint))
        else:
            points.append(
                _Point(x, _TOP - 12, "nonfinite", hint) if norm else _Point(x, _BOTTOM + 12, "zero", hint)
            )
    return {
        "points": points,
        "ticks": [
            (height(power), f"1e{power}") for power in range(low, high + 1, math.ceil((high - low) / 6))
        ],
        "ends": [label(norms[index][0].name) for index in (0, -1)],
        "total": total,
        "left": _LEFT,
        "right": _RIGHT,
    }


def _memory(by_module: Mapping[str, list[WatchedCall]]) -> dict[str, Any]:
    sizes = [(label(name), tables.summary(calls).saved_bytes or 0) for name, calls in by_module.items()]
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
        (label(name), _bars(calls[-1].outputs.get(path)), _bars(calls[-1].output_grads.get(path)))
        for name, calls in by_module.items()
        for path in list(calls[-1].outputs)[:1]
        if calls[-1]._is_leaf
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
