"""The command `gradsmith diff`, which compares a port with a recording."""

from pathlib import Path
from typing import Annotated

import typer

from gradsmith.cli import reporting, targets
from gradsmith.errors import GradsmithError

Recording = Annotated[Path, typer.Argument(help="A file from gradsmith record, or gs.record(model, x).save.")]
Port = Annotated[
    str,
    typer.Argument(help="The port, or a function that builds it, as file.py:name or package.module:name."),
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--name", metavar="OLD=NEW", help="The port's name for a module or weight. Repeat as needed."
    ),
]


def command(
    recording: Recording,
    port: Port,
    names: Names = None,
    no_lend: Annotated[
        bool, typer.Option("--no-lend", help="Compare the port as it stands, with its own weights.")
    ] = False,
    as_json: reporting.AsJson = False,
    strict: reporting.Strict = False,
) -> None:
    """Compare a ported model with a recording of the original, layer by layer."""
    from gradsmith.tools.diff import diff

    model, renames = port_for(recording, port, names)
    with targets.printing_to_stderr():
        report = diff(recording, model, renames, lend=not no_lend)
    reporting.finish(report, as_json, strict)


def port_for(recording: Path, target: str, names: list[str] | None) -> tuple[object, dict[str, str]]:
    """The port, and its names as `gs.diff` takes them."""
    from gradsmith.tools.record import storage

    renames = dict(map(_pair, names or ()))
    # A bad file is reported before the port's framework takes its seconds to load.
    with storage.opened(recording):
        built = targets.built(target, "the port")
    # A function that was written for `gradsmith record` also returns arguments.
    return built[0] if isinstance(built, tuple | list) and len(built) == 2 else built, renames


def _pair(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not sign:
        raise GradsmithError(f"`--name {text}` has no `=`.\nWrite `--name encoder.0=enc.conv1`.")
    return old, new
