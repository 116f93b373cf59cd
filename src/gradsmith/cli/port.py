"""The command `gradsmith port`, which lifts an op if need be, and emits it."""

import os
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from gradsmith.cli import targets
from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import Op
from gradsmith.tools import files
from gradsmith.tools.emit import TARGETS, emit, emitter_for
from gradsmith.tools.report import terminal


def command(
    target: Annotated[str, typer.Argument(help="The op, as file.py:name or package.module:name.")],
    to: Annotated[str, typer.Option(metavar="TARGET", help=f"One of {', '.join(TARGETS)}.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write this file, in place of standard output.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file if it exists.")] = False,
) -> None:
    """Write a gradsmith op, or a hand-written PyTorch op, as a standalone module for another framework."""
    emitter_for(to)
    if output is not None:
        output = files.as_path(output, "`--output`")
        _check_free(output, force)
    subject = targets.load(target)
    with targets.printing_to_stderr():
        source = _source(subject, to)
    if output is None:
        # As bytes, because Python reads source as UTF-8 whatever the terminal's encoding.
        typer.echo(source.encode(), nl=False)
        return
    # Again, since lifting takes a while.
    _check_free(output, force)
    files.write_text(output, source)


def _source(subject: Any, target: str) -> str:
    if isinstance(subject, Op):
        return emit(subject, target)
    from gradsmith.tools.emit.module import emit_drop_in, module_of
    from gradsmith.tools.lift import lift

    # Python would show a warning with a line of the command's own code.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        tree = module_of(subject)
        source = emit(lift(subject), target) if tree is None else emit_drop_in(tree, target)
    # A Module is lifted in each mode, and may warn alike in both.
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        typer.echo(f"warning: {terminal.text(message).plain}", err=True)
    return source


def _check_free(path: Path, force: bool) -> None:
    if not force and os.path.lexists(path) and not files.is_stream(path):
        raise GradsmithError(
            f"`{path}` already exists.\nName another file, or pass `--force` to overwrite it."
        )
