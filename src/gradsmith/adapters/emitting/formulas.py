"""Writes an op's forward and backward as the private functions of an emitted module."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from gradsmith.adapters.emitting.axes import AXES, fitted
from gradsmith.adapters.emitting.draft import Draft, block
from gradsmith.compiler import source, stages
from gradsmith.compiler.differentiate import Backward, Stage, Usage, differentiate, nonlinear_rule
from gradsmith.compiler.graph import Graph, Node
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.runtime.fences import fenced, mended_for_xla

# With a rule that is not linear in `dy`, each set of used results needs a backward of its own.
_MOST_RESULTS = 6


class Spelling(NamedTuple):
    """The way that a target writes formulas: its dialect, and a rewrite of each graph before printing."""

    dialect: source.Dialect
    # The first parameters of each function, which the module's helpers supply.
    given: Sequence[str] = ("number",)
    prepare: Callable[[Graph], Graph] = lambda graph: graph
    # The sizes of the operand that an entry `{}` of backward's `shapes` describes.
    sizes: str = "{}"
    # Whether backward may get None as the `dy` of an unused result.
    sees_unused: bool = True

    def names(self, draft: Draft) -> source.Names:
        return draft.names(*self.dialect.reserved, *self.given, "shapes", AXES)


def for_xla(dialect: source.Dialect, sizes: str) -> Spelling:
    """The spelling whose arithmetic a graph compiler cannot regroup."""
    dialect = fenced(dialect)
    return Spelling(dialect, ("number", "fence", "divisor"), partial(mended_for_xla, dialect=dialect), sizes)


def option_positions(program: Program) -> range:
    return range(program.arity, len(program.graph.inputs) - len(program.noise))


def usage_of(program: Program) -> Usage:
    """The usage that covers every call: each input may need a gradient, and may be broadcast."""
    return Usage(frozenset(range(program.arity)), scalar=frozenset(option_positions(program)))


def forward(draft: Draft, graph: Graph, spelling: Spelling, role: str = "forward", axes: str = "") -> str:
    """Defines `forward(*given, *operands)`, which returns a list of the graph's outputs, not broadcast.

    `axes` names the function that finds the axes of the graph's reductions, if it has any.
    """
    names = spelling.names(draft)
    parameters = [names.fresh(node.attr) for node in graph.inputs]
    statements, results = source.listing(spelling.prepare(graph), spelling.dialect, parameters, names)
    body = [*statements, f"return [{', '.join(results)}]"]
    if axes:
        body.insert(0, f"{AXES} = {axes}({', '.join(f'{name}.shape' for name in parameters)})")
    return draft.define_function(role, [*spelling.given, *parameters], body)


def backwards(program: Program, usage: Usage) -> dict[frozenset[int], Backward]:
    """The backward for each set of unused results that needs its own, the empty set last.

    Zeros do for an unused `dy`, except that a rule that is not linear in `dy` may answer them with more.
    """
    count = len(program.graph.outputs)
    culprit = nonlinear_rule(program.graph, usage.wanted)
    if culprit and count > _MOST_RESULTS:
        raise GradsmithError(
            f"`{program.name}` cannot be emitted: it has more than {_MOST_RESULTS} results, and the rule of "
            f"`{culprit}` is not linear in `dy`.\nSplit it into ops with fewer results."
        )
    sizes = reversed(range(count if culprit else 1))
    sets = (frozenset(unused) for size in sizes for unused in combinations(range(count), size))
    return {unused: differentiate(program.graph, usage._replace(unused=unused)) for unused in sets}


def by_unused(
    derived: dict[frozenset[int], Backward], dys: Sequence[str], body: Callable[[Backward], list[str]]
) -> list[str]:
    """Statements that run the right one of `backwards`. Any of `dys` may be None, but not all.

    The helper `or_zeros(*dys)` has to put zeros in the place of each None.
    """
    *branches, (_, whole) = derived.items()
    listed = ", ".join(dys)
    lines = [f"{listed} = or_zeros({listed})"] if len(dys) > 1 and not branches else []
    for unused, one in branches:
        lines += block("if " + " and ".join(f"{dys[index]} is None" for index in sorted(unused)), body(one))
    return [*lines, *body(whole)]


def backward(
    draft: Draft, program: Program, spelling: Spelling, axes: str = ""
) -> tuple[str, tuple[int, ...]]:
    """Defines `backward(*given, shapes, *dys, *saved)`, and returns its name and the positions of `saved`.

    It returns a gradient or None for each input. `shapes` describes each operand. The helper `sum_to(term,
    like, *shapes)` has to broadcast the term against the array `like`, and sum it to the shapes' broadcast.
    """
    graph, usage, names = program.graph, usage_of(program), spelling.names(draft)
    derived = (
        backwards(program, usage) if spelling.sees_unused else {frozenset(): differentiate(graph, usage)}
    )
    inputs, saved = graph.inputs, saved_by(derived, graph)
    named: dict[Node, str] = {node: names.fresh(node.attr) for node in inputs}
    dys = [names.fresh("dy") for _ in graph.outputs]
    sums = (one for each in derived.values() for stage in each.stages for one in stage.sums)
    used = sorted({position for _, like in sums for position in like})
    shapes = {position: names.fresh(f"{named[inputs[position]]}_shape") for position in used}

    def print_stage(stage: Stage, given: list[str]) -> source.Listing:
        statements, terms = source.listing(spelling.prepare(stage.graph), spelling.dialect, given, names)
        # A stage's first input is a gradient, and has the stage's shape.
        likes = [", ".join([given[0], *(shapes[position] for position in like)]) for _, like in stage.sums]
        return source.Listing(statements, list(map("sum_to({}, {})".format, terms, likes)))

    def print_backward(one: Backward) -> list[str]:
        known = {**named, **dict(zip(one.dys, dys, strict=True))}
        statements, gradients = stages.listing(one, known, names, print_stage)
        return [*statements, f"return [{', '.join(gradients[: program.arity])}]"]

    body = [f"{name} = shapes[{position}]" for position, name in shapes.items()]
    if axes:
        body.append(f"{AXES} = {axes}(*({spelling.sizes.format('one')} for one in shapes))")
    body += (
        by_unused(derived, dys, print_backward) if spelling.sees_unused else print_backward(*derived.values())
    )
    parameters = [*dys, *(named[inputs[position]] for position in saved)]
    return draft.define_function("backward", [*spelling.given, "shapes", *parameters], body), saved


def saved_by(derived: dict[frozenset[int], Backward], graph: Graph) -> tuple[int, ...]:
    return tuple(sorted({position for one in derived.values() for position in one.positions_read(graph)}))


def runner(
    draft: Draft, program: Program, call: str, *, extra: Sequence[str] = (), decorator: str = ""
) -> str:
    """Defines the function of a variant's inputs, its run-time options and `extra`, which returns `call`.

    `call` is an expression in `operands`, for a sequence of the results. The helper `Operands(inputs,
    options)` makes that from a list and a dict, and `draw(operands, likes, *extra)` adds the noise: `likes`
    is the program's `noise`.
    """
    names, positions = draft.names("operands", "tuple", *extra), option_positions(program)
    parameters = [names.fresh(program.label(position)) for position in range(positions.stop)]
    options = [f'"{program.label(position)}": {parameters[position]}' for position in positions]
    body = [f"operands = Operands([{', '.join(parameters[: program.arity])}], {{{', '.join(options)}}})"]
    if program.widens:
        body.append("operands.result = operands.compute")
    if program.noise:
        body.append(f"draw({', '.join(['operands', str(list(program.noise)), *extra])})")
    body.append(f"return tuple({call})" if program.is_tuple else f"return {call}[0]")
    return draft.define_function("", [*parameters, *extra], body, decorator)


def usual_runner(
    draft: Draft, program: Program, spelling: Spelling, extra: Sequence[str] = (), decorator: str = ""
) -> str:
    """Defines the runner that passes forward and backward to the helper `run`."""
    program, axes = fitted(draft, program)
    value = forward(draft, program.graph, spelling, axes=axes)
    gradients, saved = backward(draft, program, spelling, axes)
    call = f"run(operands, {value}, {gradients}, saved={saved})"
    return runner(draft, program, call, extra=extra, decorator=decorator)
