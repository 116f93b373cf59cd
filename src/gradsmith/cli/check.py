"""The command `gradsmith check`, which audits an op."""

from typing import Annotated

import typer

from gradsmith.cli import reporting, targets


def command(
    target: Annotated[str, typer.Argument(help="The op, as file.py:name or package.module:name.")],
    against: Annotated[
        str | None, typer.Option(metavar="TARGET", help="An op that it should equal, in any framework.")
    ] = None,
    as_json: reporting.AsJson = False,
    strict: reporting.Strict = False,
) -> None:
    """Find the faults in a hand-written op."""
    from gradsmith.tools.check import check

    subject = targets.load(target)
    reference = None if against is None else targets.load(against)
    with targets.printing_to_stderr():
        report = check(subject, against=reference)
    reporting.finish(report, as_json, strict)
