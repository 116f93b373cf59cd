"""Line charts as inline SVG, which the templates `chart.html` and `charts.html` draw."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from gradsmith.tools.report import page
from gradsmith.tools.report.layout import figure

# The margins round the plot, and the most points that are drawn of one series.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 12, 20, 34
_MOST_POINTS = 600


class Series(NamedTuple):
    """One curve. The style "bad" has dots and no line. A series with `hints` has a dot for each."""

    label: str
    xs: ArrayLike
    ys: ArrayLike
    style: str = "values"
    hints: Sequence[str] = ()


def lines(
    title: str,
    series: Sequence[Series],
    size: tuple[int, int] = (520, 240),
    is_log: bool = False,
    names: Sequence[str] = (),
) -> Markup:
    """A chart of some series.

    A point that is not finite goes above the plot, and a zero on a log scale below it. `names` label the
    whole numbers of the x axis, from 0.
    """
    series = [one for one in series if np.size(one.xs)]
    right, bottom = size[0] - _RIGHT, size[1] - _BOTTOM
    with np.errstate(all="ignore"):
        heights: list[Any] = [np.log10(one.ys) if is_log else np.asarray(one.ys, float) for one in series]
    across, up = _span([one.xs for one in series]), _span(heights)
    y_ticks = _ticks(*up, whole=is_log, count=max(2, size[1] // 60))
    up = y_ticks[0], y_ticks[-1]

    def x_of(x: float) -> float:
        return round(float(np.interp(x, across, (_LEFT + 4, right - 4))), 1)

    def y_of(y: float) -> float:
        if math.isfinite(y):
            return round(float(np.interp(y, up, (bottom, _TOP))), 1)
        return bottom + 9 if is_log and y < 0 else _TOP - 10

    drawn: list[dict[str, Any]] = []
    for one, ys in zip(series, heights, strict=True):
        xs = np.asarray(one.xs, float)
        chosen = np.unique(np.linspace(0, xs.size - 1, _MOST_POINTS).round().astype(int))
        runs = itertools.groupby(chosen, lambda index, ys=ys: math.isfinite(ys[index]))  # type: ignore[misc]
        paths = [
            " ".join(f"{x_of(xs[i])},{y_of(ys[i])}" for i in run) for is_finite, run in runs if is_finite
        ]
        dots = [
            (
                x_of(xs[i]),
                y_of(ys[i]),
                _kind(ys[i], one.style, is_log),
                one.hints[i] if one.hints else f"{figure(xs[i])}: {figure(float(np.asarray(one.ys)[i]))}",
            )
            for i in chosen
            if one.hints or one.style == "bad" or (is_log and not math.isfinite(ys[i]))
        ]
        drawn.append({"series": one, "paths": [] if one.style == "bad" else paths, "dots": dots})
    if names:
        # As many as fit side by side.
        room = max(2, int((right - _LEFT) / (6.2 * max(map(len, names)) + 14)))
        x_ticks = [(float(i), names[i]) for i in range(0, len(names), math.ceil(len(names) / room))]
    else:
        x_ticks = [(x, figure(x)) for x in _ticks(*across) if across[0] <= x <= across[1]]
    return page.render(
        "chart.html",
        title=title,
        size=size,
        drawn=drawn,
        edges=(_LEFT, right),
        margins={kind: y for one in drawn for _, y, kind, _ in one["dots"] if not _TOP <= y <= bottom},
        x_ticks=[(x_of(x), text) for x, text in x_ticks],
        y_ticks=[(y_of(y), _power_of_ten(y) if is_log else f"{y:.4g}") for y in y_ticks],
    )


def row(charts: Sequence[Markup], caption: str) -> Markup:
    """Charts side by side, on as many lines as they need."""
    return page.render("charts.html", charts=charts, caption=caption)


def _power_of_ten(exponent: float) -> str:
    return f"{10**exponent:g}" if abs(exponent) <= 3 else f"1e{exponent:.0f}"


def _kind(height: float, style: str, is_log: bool) -> str:
    return style if math.isfinite(height) else "zero" if is_log and height < 0 else "bad"


def _span(arrays: Sequence[ArrayLike]) -> tuple[float, float]:
    values = np.concatenate([np.zeros(0), *(np.ravel(one) for one in arrays)])
    values = np.clip(values[np.isfinite(values)], -1e300, 1e300)
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    size = max(-low, high)
    if high - low > 1e-3 * size + 1e-300:
        return low, high
    # A constant, perhaps with rounding errors, goes in the middle. Zero goes at the bottom, as a rate should.
    return low - size / 2, high + (size / 2 or 1)


def _ticks(low: float, high: float, whole: bool = False, count: int = 6) -> list[float]:
    """Round numbers at equal steps, from at most `low` to at least `high`."""
    rough = max((high - low) / count, 1 if whole else 0)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= 0.999 * rough)
    return [step * n + 0.0 for n in range(math.floor(low / step + 1e-3), math.ceil(high / step - 1e-3) + 1)]
