"""The command `gradsmith show`, which describes an op or lists the catalogue."""

import difflib
import inspect
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console

from gradsmith import ops
from gradsmith.cli import targets
from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import definition_of
from gradsmith.tools import files
from gradsmith.tools.check import source
from gradsmith.tools.plot.curves import Curves, sample
from gradsmith.tools.report import terminal
from gradsmith.tools.report.layout import Table

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.-=+*#@"
_COLUMNS = 64


def command(
    name: Annotated[
        str | None, typer.Argument(help="An op of the catalogue, file.py:name or package.module:name.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw it into this file, such as op.png.")] = None,
) -> None:
    """Show an op's formulas, what it saves, and its curves. With no name, list the catalogue."""
    console = Console()
    if name is None:
        if plot is not None:
            raise GradsmithError(
                "`--plot` needs an op.\nName one, as in `gradsmith show mish --plot mish.png`."
            )
        rows = [(name, (getattr(ops, name).__doc__ or "").partition("\n")[0]) for name in ops.__all__]
        console.print(terminal.grid(Table("", ("op", "what it does"), rows, text_columns=2)))
        return
    op = _find(name)
    curves = _curves_of(op)
    if plot is not None:
        _save(curves, plot)
    bars = _PLAIN_BARS if console.options.ascii_only else _BARS
    console.print(terminal.text(curves.call, "bold"))
    for part in filter(None, (inspect.getdoc(op), curves.formulas, _sketches(curves, bars))):
        console.print(terminal.text(f"\n{part}"), soft_wrap=True)


def _find(name: str) -> object:
    if ":" in name:
        return targets.load(name)
    if name not in ops.__all__:
        close = "".join(
            f"Did you mean `{one}`? " for one in difflib.get_close_matches(name, ops.__all__, n=1)
        )
        raise GradsmithError(
            f"The catalogue has no `{name}`.\n{close}`gradsmith show` lists it. Name yours as file.py:name."
        )
    return getattr(ops, name)


def _curves_of(op: object) -> Curves:
    definition = definition_of(op, "`gradsmith show`")
    try:
        return sample(definition, {})
    except GradsmithError:
        raise
    except Exception as error:
        if (line := source.raising(error)) is None:
            raise
        raise GradsmithError(
            f"`{definition.name}` raises {type(error).__name__} at {line}: {' '.join(str(error).split())}\n"
            f"Mend that line, or give each option a default. One that has none is shown at 1."
        ) from error


def _sketches(curves: Curves, bars: str) -> str:
    lines = [f"along {curves.axis}, from {curves.x[0]:g} to {curves.x[-1]:g}:"]
    for label, curve in {"value": curves.value, **curves.gradients}.items():
        lines += _sketch(label, curve, bars)
    return "\n".join(lines)


def _sketch(label: str, curve: NDArray[np.float64], bars: str) -> list[str]:
    finite = curve[np.isfinite(curve)]
    if not finite.size:
        return [f"    {label}: nowhere finite"]
    low, high = finite.min(), finite.max()
    points = curve[:: len(curve) // _COLUMNS]
    heights = np.interp(points, (low, high), (0, len(bars) - 1)) if low < high else np.zeros_like(points)
    line = "".join(bars[round(h)] if np.isfinite(y) else " " for h, y in zip(heights, points, strict=True))
    return [f"    {label}: {low + 0:.3g} to {high + 0:.3g}", f"    {line}"]


def _save(curves: Curves, path: Path) -> None:
    from gradsmith.tools.plot import plotting

    figure = plotting.figure_of(curves)
    kind, known = path.suffix[1:].lower(), ("png", "svg", "pdf", "jpg", "jpeg")
    if kind not in known:
        raise GradsmithError(
            f"A plot cannot be saved as `{path}`.\nEnd the name in one of .{', .'.join(known)}."
        )
    with files.replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=150)
