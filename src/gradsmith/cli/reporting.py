"""The flags and the output that the commands share."""

from typing import Annotated

import typer
from rich.console import Console

from gradsmith.tools.report import Report

AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")]


def finish(report: Report, as_json: bool, strict: bool) -> None:
    if as_json:
        typer.echo(report._json(), nl=False)
    else:
        Console().print(report)
    raise typer.Exit(1 if report._failures(strict) else 0)
