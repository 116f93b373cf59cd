"""Programs are written against these. A line of fixtures/api.txt may only gain an optional argument."""

import typer

import gradsmith as gs
from gradsmith import cli
from gradsmith.tools import report
from tests.api import PINNED, lines


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def commands():
    for name, command in typer.main.get_command(cli._app()).commands.items():
        yield " ".join(["gradsmith", name, *(word for one in command.params for word in one.opts)])


def test_the_public_names_and_signatures_are_the_pinned_ones():
    found = [
        *lines(gs, set(gs.__all__) - {"ops", "GradsmithError"}),
        *lines(gs.ops, gs.ops.__all__, "ops."),
        *lines(gs.ops.rbf, public(gs.ops.rbf), "ops.rbf."),
        *lines(report, ["Finding"]),
        *lines(report.Report.__new__(report.Report), set(public(report.Report)) - {"ok"}, "report."),
        *commands(),
    ]
    for name in ("torch", "mindspore", "keras"):
        found += lines(getattr(gs, name), getattr(gs, name).__all__, f"{name}.")
    assert sorted(found) == sorted(line for line in PINNED if not line.startswith("mxnet."))
    assert issubclass(gs.GradsmithError, Exception)
