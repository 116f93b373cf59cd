"""The `gradsmith` command. Each subcommand is the function `command` of the module of its name."""

import importlib
import io
import sys

import typer

from gradsmith.errors import GradsmithError
from gradsmith.tools.report import terminal

COMMANDS = ("check", "show", "port", "record", "diff", "convert", "doctor", "build")
_BAD_INPUT = 2


def _app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def gradsmith() -> None:
        """Audit, show and port differentiable operators. Exit 1 means an error finding, and 2 bad input."""

    for name in COMMANDS:
        app.command(name)(importlib.import_module(f"gradsmith.cli.{name}").command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _app()(prog_name="gradsmith")
    except GradsmithError as error:
        typer.echo(f"error: {terminal.text(str(error)).plain}", err=True)
        raise SystemExit(_BAD_INPUT) from None
