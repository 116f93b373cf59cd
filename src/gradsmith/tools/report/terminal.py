"""A report in the terminal. Every string goes through `text`, so that none is read as markup."""

import re
import shutil
from collections import Counter

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.text import Text

from gradsmith.tools.report.layout import Outline, Table

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
# One detach can leave hundreds of parameters without a gradient, and push everything else off the screen.
_MOST_ALIKE = 10
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# A line under the header, in ASCII, which every console and log file can hold.
_RULED_HEAD = rich.box.Box(str(rich.box.SIMPLE_HEAD).replace("\u2500", "-"), ascii=True)


def text(words: str, style: str = "") -> Text:
    """`words` as they stand, with control characters spelled out."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], words), style, overflow="fold")


def renderable(outline: Outline) -> RenderableType:
    parts: list[RenderableType] = [text(f"{outline.title}: {outline.summary}", "bold")]
    counts: Counter[tuple[str, str]] = Counter()
    for finding in outline.findings:
        counts[finding.severity, finding.code] += not outline.is_grouped
        if counts[finding.severity, finding.code] > _MOST_ALIKE:
            continue
        heading = text(f"{finding.severity} {finding.code}", _STYLES[finding.severity])
        lines = [finding.message, *([f"Fix: {finding.fix}"] if finding.fix else [])]
        parts += [Text(), Text.assemble(heading, " at ", text(finding.where), overflow="fold")]
        parts.append(Padding(text("\n".join(lines)), (0, 0, 0, 2), expand=False))
    for (severity, code), count in counts.items():
        if count > _MOST_ALIKE:
            more = (
                f"{count - _MOST_ALIKE} more of {severity} {code} are in `.findings`, and in the JSON form."
            )
            parts += [Text(), text(more, _STYLES[severity])]
    for table in outline.tables:
        if table.in_terminal and table.rows:
            parts += [Text(), text(table.title, "bold"), _Fitted(*table)]
    return Group(*parts)


class _Fitted(Table):
    """A table that leaves out its spare columns if the terminal is too narrow for them."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        cells = zip(self.columns, *self.rows, strict=True)
        widths = {index: max(map(cell_len, column)) for index, column in enumerate(cells)}
        for name in self.spare:
            if sum(widths.values()) + 2 * (len(widths) - 1) > options.max_width:
                del widths[self.columns.index(name)]
        columns, *rows = ([row[index] for index in widths] for row in (self.columns, *self.rows))
        yield grid(Table(self.title, columns, rows, sum(index < self.text_columns for index in widths)))


def grid(table: Table) -> rich.table.Table:
    result = rich.table.Table(box=_RULED_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, name in enumerate(table.columns):
        result.add_column(
            text(name), justify="left" if index < table.text_columns else "right", overflow="fold"
        )
    for row in table.rows:
        result.add_row(*map(text, row))
    return result


def plain(content: RenderableType) -> str:
    """The content as a string that `print` accepts: no colour, and the terminal's width and encoding."""
    width = shutil.get_terminal_size((100, 24)).columns
    console = Console(width=width, color_system=None, force_jupyter=False, legacy_windows=False)
    with console.capture() as captured:
        console.print(content)
    written = captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding)
    return "\n".join(line.rstrip() for line in written.splitlines())
