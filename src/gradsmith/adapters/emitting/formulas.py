"""Writes an op's forward and backward as the private functions of an emitted module."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gradsmith.adapters.emitting.draft import Draft
from gradsmith.compiler import source, stages
from gradsmith.compiler.differentiate import Stage, Usage, differentiate
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.program import Program
from gradsmith.runtime.fences import fenced, mended_for_xla


class Spelling(NamedTuple):
    """The way that a target writes formulas: its dialect, and a rewrite of each graph before printing."""

    dialect: source.Dialect
    # The first parameters of each function, which the module's helpers supply.
    given: Sequence[str] = ("number",)
    prepare: Callable[[Graph], Graph] = lambda graph: graph

    def names(self, draft: Draft) -> source.Names:
        return draft.names(*self.dialect.reserved, *self.given, "shapes")


def for_xla(dialect: source.Dialect) -> Spelling:
    """The spelling whose arithmetic a graph compiler cannot regroup."""
    dialect = fenced(dialect)
    return Spelling(dialect, ("number", "fence", "divisor"), partial(mended_for_xla, dialect=dialect))


def option_positions(program: Program) -> range:
    return range(program.arity, len(program.graph.inputs) - len(program.noise))


def usage_of(program: Program) -> Usage:
    """The usage that covers every call: each input may need a gradient, and may be broadcast."""
    return Usage(frozenset(range(program.arity)), scalar=frozenset(option_positions(program)))


def forward(draft: Draft, graph: Graph, spelling: Spelling, role: str = "forward") -> str:
    """Defines `forward(*given, *operands)`, which returns the graph's outputs, not broadcast."""
    names = spelling.names(draft)
    parameters = [names.fresh(node.attr) for node in graph.inputs]
    statements, results = source.listing(spelling.prepare(graph), spelling.dialect, parameters, names)
    body = [*statements, f"return {', '.join(results)}"]
    return draft.define_function(role, [*spelling.given, *parameters], body)


def backward(draft: Draft, program: Program, spelling: Spelling) -> tuple[str, tuple[int, ...]]:
    """Defines `backward(*given, shapes, dy, *saved)`, and returns its name and the positions of `saved`.

    It returns a gradient or None for each input. `shapes` describes each operand. The helper `sum_to(term,
    like, *shapes)` has to broadcast the term against the array `like`, and sum it to the shapes' broadcast.
    """
    derived, inputs = differentiate(program.graph, usage_of(program)), program.graph.inputs
    names, saved = spelling.names(draft), derived.positions_read(program.graph)
    named = {node: names.fresh(node.attr) for node in (*inputs, *derived.dys)}
    used = sorted({position for stage in derived.stages for _, like in stage.sums for position in like})
    shapes = {position: names.fresh(f"{named[inputs[position]]}_shape") for position in used}

    def print_stage(stage: Stage, given: list[str]) -> source.Listing:
        statements, terms = source.listing(spelling.prepare(stage.graph), spelling.dialect, given, names)
        # A stage's first input is a gradient, and has the stage's shape.
        likes = [", ".join([given[0], *(shapes[position] for position in like)]) for _, like in stage.sums]
        return source.Listing(statements, list(map("sum_to({}, {})".format, terms, likes)))

    statements, gradients = stages.listing(derived, named, names, print_stage)
    body = [f"{name} = shapes[{position}]" for position, name in shapes.items()]
    body += [*statements, f"return [{', '.join(gradients[: program.arity])}]"]
    parameters = [named[node] for node in (*derived.dys, *(inputs[position] for position in saved))]
    return draft.define_function("backward", [*spelling.given, "shapes", *parameters], body), saved


def runner(
    draft: Draft, program: Program, call: str, *, extra: Sequence[str] = (), decorator: str = ""
) -> str:
    """Defines the function of a variant's inputs, its run-time options and `extra`, which returns `call`.

    `call` is an expression in `operands`. The helper `Operands(inputs, options)` makes that from a list and a
    dict, and `draw(operands, likes, *extra)` adds the noise: `likes` is the program's `noise`.
    """
    names, positions = draft.names("operands", *extra), option_positions(program)
    parameters = [names.fresh(program.label(position)) for position in range(positions.stop)]
    options = [f'"{program.label(position)}": {parameters[position]}' for position in positions]
    body = [f"operands = Operands([{', '.join(parameters[: program.arity])}], {{{', '.join(options)}}})"]
    if program.noise:
        body.append(f"draw({', '.join(['operands', str(list(program.noise)), *extra])})")
    return draft.define_function("", [*parameters, *extra], [*body, f"return {call}"], decorator)


def usual_runner(
    draft: Draft, program: Program, spelling: Spelling, extra: Sequence[str] = (), decorator: str = ""
) -> str:
    """Defines the runner that passes forward and backward to the helper `run`."""
    value = forward(draft, program.graph, spelling)
    gradients, saved = backward(draft, program, spelling)
    call = f"run(operands, {value}, {gradients}, saved={saved})"
    return runner(draft, program, call, extra=extra, decorator=decorator)
