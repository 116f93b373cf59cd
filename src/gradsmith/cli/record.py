"""The command `gradsmith record`, which records a model for `gradsmith diff` and `gradsmith convert`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from gradsmith.cli import targets
from gradsmith.errors import GradsmithError
from gradsmith.tools import files
from gradsmith.tools.report import terminal


def command(
    target: Annotated[
        str,
        typer.Argument(help="A function that returns (model, args), as file.py:name or package.module:name."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
) -> None:
    """Record one forward and backward pass of a model, in the mode that it is in."""
    from gradsmith.tools.record import record

    path = files.as_path(output, "`--output`")
    built = targets.built(target, "(model, args)")
    if not isinstance(built, tuple | list) or len(built) != 2:
        raise GradsmithError(
            f"`{target}` gives a `{type(built).__name__}`, and no pair of a model and its arguments.\n"
            f"End it with `return model, (x,)`. For keywords, give a dict."
        )
    model, given = built
    args = () if isinstance(given, Mapping) else given if isinstance(given, tuple | list) else (given,)
    with targets.printing_to_stderr():
        try:
            recording = record(model, *args, kwargs=given if isinstance(given, Mapping) else None)
        except GradsmithError:
            raise
        except Exception as error:
            raise GradsmithError(
                f"The model of `{target}` raises {type(error).__name__}: {' '.join(str(error).split())}\n"
                f"Return arguments on which its forward and backward run."
            ) from error
    recording.save(path)
    typer.echo(terminal.text(f"{path}: {repr(recording).strip('<>')}").plain, err=True)
