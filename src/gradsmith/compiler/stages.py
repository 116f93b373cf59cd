"""Prints backward's stages as Python source. `Backward.run` is the same walk, on tensors."""

from collections.abc import Callable

from gradsmith.compiler.differentiate import Backward, Stage
from gradsmith.compiler.graph import Node
from gradsmith.compiler.source import Listing, Names

# From a stage and the variables of its inputs, gives statements and an expression for each of its sums.
StagePrinter = Callable[[Stage, list[str]], Listing]


def listing(backward: Backward, named: dict[Node, str], names: Names, print_stage: StagePrinter) -> Listing:
    """Statements that run every stage, and for each input of forward its gradient's variable, or "None".

    `named` has the variable of every leaf that backward reads.
    """
    named, statements = dict(named), []
    for stage in backward.stages:
        printed = print_stage(stage, [named[node] for node in stage.graph.inputs])
        statements += printed.statements
        for (node, _), term in zip(stage.sums, printed.results, strict=True):
            if node in named:
                term = f"{named[node]} + {term}"
            else:
                named[node] = names.fresh(node.attr)
            statements.append(f"{named[node]} = {term}")
    return Listing(statements, ["None" if node is None else named[node] for node in backward.gradients])
