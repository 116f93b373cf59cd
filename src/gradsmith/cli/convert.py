"""The command `gradsmith convert`, which writes a recording's weights as the port's own checkpoint."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gradsmith.cli import diff, reporting, targets
from gradsmith.errors import GradsmithError
from gradsmith.tools import files


def command(
    recording: diff.Recording,
    port: diff.Port,
    output: Annotated[Path, typer.Option("--output", "-o", help="The checkpoint to write.")],
    names: diff.Names = None,
    as_json: reporting.AsJson = False,
    strict: reporting.Strict = False,
) -> None:
    """Write the recorded weights as a checkpoint of the port, and check that its framework loads it."""
    from gradsmith.tools.convert import to_checkpoint

    path = files.as_path(output, "`--output`")
    model, renames = diff.port_for(recording, port, names)
    if os.path.exists(path) and path.samefile(recording.expanduser()):
        raise GradsmithError(f"`{path}` is the recording itself.\nName another file for the checkpoint.")
    with targets.printing_to_stderr():
        report = to_checkpoint(recording, model, renames, path)
    reporting.finish(report, as_json, strict)
