"""The parts of a report, as plain text that the terminal and the page each escape in their own way."""

from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from gradsmith.tools.report.finding import Finding


def figure(value: float | None) -> str:
    """A number for a table's cell."""
    return "" if value is None else f"{value:.3g}".replace("nan", "NaN")


class Table(NamedTuple):
    """A table of strings. The first `text_columns` columns hold words, and the rest figures."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    in_terminal: bool = True
    # The columns that a narrow terminal leaves out, in this order, before it folds any text.
    spare: Sequence[str] = ()


class Figure(NamedTuple):
    """A chart, which only the HTML page shows. Make `markup` with `page.render`, which escapes."""

    title: str
    markup: Markup


class Outline(NamedTuple):
    """All the parts of one report, in the order in which they are shown."""

    title: str
    summary: str
    findings: Sequence[Finding]
    figures: Sequence[Figure]
    tables: Sequence[Table]
    # Whether each finding stands for a cause of its own, so that none may be left out.
    is_grouped: bool = False
