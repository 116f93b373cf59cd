"""The command `gradsmith diff`, which compares a port with a recording."""

from pathlib import Path
from typing import Annotated

import typer

from gradsmith.cli import reporting, targets
from gradsmith.errors import GradsmithError
from gradsmith.language.kinds import framework_of


def command(
    recording: Annotated[Path, typer.Argument(help="A file from gs.record(model, x).save(path).")],
    port: Annotated[
        str,
        typer.Argument(
            help="The port, or a function that builds it, as file.py:name or package.module:name."
        ),
    ],
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--name", metavar="OLD=NEW", help="The port's name for a module or weight. Repeat as needed."
        ),
    ] = None,
    as_json: reporting.AsJson = False,
    strict: reporting.Strict = False,
) -> None:
    """Compare a ported model with a recording of the original, layer by layer."""
    from gradsmith.tools.diff import diff
    from gradsmith.tools.record import storage

    renames = dict(map(_pair, names or ()))
    # A bad file is reported before the port's framework takes its seconds to load.
    with storage.opened(recording):
        target = targets.load(port)
    with targets.printing_to_stderr():
        report = diff(recording, _built(target, port), renames)
    reporting.finish(report, as_json, strict)


def _pair(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not sign:
        raise GradsmithError(f"`--name {text}` has no `=`.\nWrite `--name encoder.0=enc.conv1`.")
    return old, new


def _built(target: object, name: str) -> object:
    if framework_of(type(target)) or not callable(target):
        return target
    try:
        return target()
    except Exception as error:
        raise GradsmithError(
            f"`{name}` raises {type(error).__name__} when it is called: {' '.join(str(error).split())}\n"
            f"Name a function that takes no arguments and returns the port."
        ) from error
