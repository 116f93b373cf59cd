"""Writes the function with which an emitted module works out, at each call, which axes it reduces.

An op's reductions are fitted to its operands' shapes before they are differentiated, and a module does not
know those. So its formulas read their axes from a tuple, which this function makes from the shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gradsmith.adapters.emitting.draft import Draft
from gradsmith.compiler import extents
from gradsmith.compiler.graph import walk
from gradsmith.compiler.program import Program
from gradsmith.compiler.reductions import fitted_by

# The variable that holds the tuple.
AXES = "axes"


@dataclass(frozen=True)
class _Later:
    """A stand-in for a value that is known only at run time. It prints as the source that reads it."""

    source: str

    def __repr__(self) -> str:
        return self.source


def fitted(draft: Draft, program: Program, decorator: str = "") -> tuple[Program, str]:
    """The program with stand-ins for its axes, and the name of the function from shapes to those.

    A program without reductions comes back as it is, with no name.
    """
    if not program.reduces:
        return program, ""
    names = draft.names(AXES, "tuple")
    parameters = [names.fresh(node.attr) for node in program.graph.inputs]
    results = {f"extent_of({name})": name for name in parameters}
    axes: list[str] = []

    def solve(function: Callable[..., Any], *arguments: Any) -> _Later:
        call = f"{function.__name__}({', '.join(map(repr, arguments))})"
        if call not in results:
            if function is extents.after_reducing:
                results[call] = names.fresh("reduced")
            elif function is extents.check_summed_once:
                results[call] = ""
            else:
                results[call] = f"{AXES}[{len(axes)}]"
                axes.append(call)
        return _Later(results[call])

    graph = fitted_by(solve, program.graph, [*map(_Later, parameters)])
    # A rule is fitted when it is first read.
    _ = [node.attr.rule for node in walk(graph.outputs) if node.op == "call"]
    body = [f"return tuple({AXES})"]
    for call, name in reversed(results.items()):
        if not name.isidentifier() or any(name in line for line in body):
            body.insert(0, f"{name} = {call}" if name else call)
    body.insert(0, f"{AXES} = [()] * {len(axes)}")
    return replace(program, graph=graph), draft.define_function("axes", parameters, body, decorator)
