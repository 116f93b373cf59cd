"""The Matplotlib figure of `op.plot`: an op's curves, above its formulas."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from gradsmith.errors import needs_extra
from gradsmith.language.definition import Definition
from gradsmith.tools.plot.curves import Curves, sample

with needs_extra("plot", "matplotlib", "A plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches.
_WIDTH, _CURVES_HEIGHT, _LINE_HEIGHT = 8, 3.2, 0.15
_MOST_LINES, _MOST_COLUMNS = 40, 110


def plot(definition: Definition, options: Mapping[str, Any]) -> Figure:
    """The figure is pyplot's, so that `plt.show()` and notebooks find it."""
    from matplotlib import pyplot

    return figure_of(sample(definition, options), pyplot.figure)


def figure_of(curves: Curves, new: Callable[[], Figure] = Figure) -> Figure:
    lines = [
        part
        for line in curves.formulas.splitlines()
        for part in textwrap.wrap(line, _MOST_COLUMNS, subsequent_indent=" " * 8)
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["    ... (`explain` gives the rest)"]
    heights = [_CURVES_HEIGHT, _LINE_HEIGHT * len(lines)]
    figure = new()
    figure.set_size_inches(_WIDTH, sum(heights) + 0.5)
    figure.set_layout_engine("constrained")
    above, below = figure.subplots(2, height_ratios=heights)
    draw_curves(above, curves)
    # A `$` in a user's name or option must not start Matplotlib's maths.
    above.set_title(textwrap.fill(curves.call, 80), parse_math=False)
    above.set_xlabel(curves.axis)
    above.legend(frameon=False)
    below.set_axis_off()
    below.text(0, 1, "\n".join(lines), family="monospace", size=8, va="top", parse_math=False)
    return figure


def draw_curves(axes: Axes, curves: Curves) -> None:
    axes.plot(curves.x, curves.value, label="value", linewidth=2)
    for label, gradient in curves.gradients.items():
        axes.plot(curves.x, gradient, label=label, linewidth=1.2)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
