"""Writes the tables and the gallery of docs/catalogue.md from the ops themselves."""

import importlib
import inspect
import re
from pathlib import Path

from matplotlib.figure import Figure

from gradsmith import ops
from gradsmith.tools.plot.curves import sample
from gradsmith.tools.plot.plotting import draw_curves

PAGE = Path(__file__).parent.parent / "docs" / "catalogue.md"
GROUPS = {
    "quantisers": "Quantisers",
    "scaled": "Quantisers with a scale from the data",
    "shapers": "Gradient shapers",
    "spikes": "Spikes",
    "neurons": "Scans",
    "activations": "Activations",
    "compression": "Compression",
    "others": "A normalisation and a loss",
}
COLUMNS = 6


def members(group):
    module = importlib.import_module(f"gradsmith.ops.{group}")
    named = (op for name, op in vars(module).items() if name in ops.__all__)
    return [op for op in named if op.__wrapped__.__module__ == module.__name__]


def row(op):
    signature = inspect.signature(op)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    call = f"{op.__name__}{inspect.Signature(parameters)}"
    meaning = " ".join(inspect.getdoc(op).split()).replace("**", "^")
    return f"| `{call}` | {meaning} |"


def page():
    """The page as it should be."""
    tables = [
        "\n".join([f"## {title}\n", "| Op | Value and gradient |", "|---|---|", *map(row, members(group))])
        for group, title in GROUPS.items()
    ]
    written = "\n\n".join(["", *tables, ""])
    text = PAGE.read_text(encoding="utf-8")
    return re.sub(r"(?s)(?<=its picture. -->).*(?=<!-- End)", lambda _: written, text)


def gallery():
    every = [op for group in GROUPS for op in members(group)]
    rows = -(-len(every) // COLUMNS)
    figure = Figure(figsize=(2 * COLUMNS, 1.45 * rows), layout="constrained")
    for index, op in enumerate(every, 1):
        axes = figure.add_subplot(rows, COLUMNS, index)
        draw_curves(axes, sample(op._definition, {}))
        axes.set_title(op.__name__, size=10)
        axes.tick_params(labelsize=7)
    return figure


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    gallery().savefig(PAGE.parent / "images" / "catalogue.png", dpi=90)
