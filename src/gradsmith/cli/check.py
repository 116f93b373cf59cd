"""The command `gradsmith check`, which audits an op."""

from typing import Annotated

import typer

from gradsmith.cli import reporting, targets
from gradsmith.errors import GradsmithError


def command(
    target: Annotated[
        str, typer.Argument(help="file.py:name or package.module:name. With no name, all ops there.")
    ],
    against: Annotated[
        str | None, typer.Option(metavar="TARGET", help="An op that it should equal, in any framework.")
    ] = None,
    as_json: reporting.AsJson = False,
    strict: reporting.Strict = False,
) -> None:
    """Find the faults in a hand-written op, or in each that a file defines."""
    from gradsmith.tools.audit.survey import survey
    from gradsmith.tools.check import check

    if not targets.has_name(target):
        if against is not None:
            raise GradsmithError(f"`--against` compares one op.\nName it, as in `{target}:name`.")
        module = targets.load_module(target)
        with targets.printing_to_stderr():
            surveyed = survey(module, target)
        reporting.finish(surveyed, as_json, strict)
    subject = targets.load(target)
    reference = None if against is None else targets.load(against)
    with targets.printing_to_stderr():
        report = check(subject, against=reference)
    reporting.finish(report, as_json, strict)
