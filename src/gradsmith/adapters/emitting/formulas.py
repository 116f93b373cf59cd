"""Writes an op's forward and backward as the private functions of an emitted module."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradsmith.adapters.emitting.module import Module
from gradsmith.compiler import source
from gradsmith.compiler.differentiate import Backward, Usage, differentiate
from gradsmith.compiler.graph import Graph, Node
from gradsmith.compiler.program import Program


class Spelling(NamedTuple):
    dialect: source.Dialect
    # The first parameters of each function, which the module's helpers supply.
    given: Sequence[str] = ("number",)
    prepare: Callable[[Graph], Graph] = lambda graph: graph

    def names(self, module: Module) -> source.Names:
        return module.names(*self.dialect.reserved, *self.given, "shapes")


def backward_of(program: Program) -> Backward:
    """One backward for every call: each input may need a gradient, and may be broadcast."""
    options = range(program.arity, len(program.graph.inputs) - len(program.noise))
    return differentiate(program.graph, Usage(frozenset(range(program.arity)), scalar=frozenset(options)))


def saved(program: Program) -> tuple[int, ...]:
    """The positions of the operands that backward reads."""
    return backward_of(program).positions_read(program.graph)


def forward(module: Module, graph: Graph, spelling: Spelling, role: str = "forward") -> str:
    """Defines `forward(*given, *operands)`, which returns the graph's outputs, not broadcast."""
    names = spelling.names(module)
    parameters = [names.fresh(node.attr) for node in graph.inputs]
    statements, results = source.listing(spelling.prepare(graph), spelling.dialect, parameters, names)
    body = [*statements, f"return {', '.join(results)}"]
    return module.define_function(role, [*spelling.given, *parameters], body)


def backward(module: Module, program: Program, spelling: Spelling) -> str:
    """Defines `backward(*given, shapes, dy, *saved)`, which returns a gradient or None for each input.

    `shapes` describes each operand. The helper `sum_to(term, like, *shapes)` has to broadcast the term
    against the array `like`, and sum it to the shape that `shapes` broadcast to.
    """
    plan, inputs = backward_of(program), program.graph.inputs
    names = spelling.names(module)
    named = {node: names.fresh(node.attr) for node in (*inputs, *plan.dys)}
    parameters = [named[node] for node in (*plan.dys, *(inputs[position] for position in saved(program)))]
    used = sorted({position for stage in plan.stages for _, like in stage.sums for position in like})
    shapes = {position: names.fresh(f"{named[inputs[position]]}_shape") for position in used}
    body = [f"{name} = shapes[{position}]" for position, name in shapes.items()]
    for stage in plan.stages:
        given = [named[node] for node in stage.graph.inputs]
        statements, results = source.listing(spelling.prepare(stage.graph), spelling.dialect, given, names)
        body += statements
        for (node, like), result in zip(stage.sums, results, strict=True):
            # A stage's first input is a gradient, and has the stage's shape.
            term = f"sum_to({', '.join([result, given[0], *(shapes[position] for position in like)])})"
            body.append(_accumulated(node, term, named, names))
    gradients = ["None" if node is None else named[node] for node in plan.gradients[: program.arity]]
    body.append(f"return [{', '.join(gradients)}]")
    return module.define_function("backward", [*spelling.given, "shapes", *parameters], body)


def runner(
    module: Module,
    program: Program,
    call: str,
    *,
    extra: Sequence[str] = (),
    decorator: str = "",
) -> str:
    """Defines the function of a variant's inputs, its run-time options and `extra`, which returns `call`.

    `call` is an expression in `operands`. The helper `Operands(inputs, options)` makes that from a list and a
    dict, and `draw(operands, likes, *extra)` adds the noise: `likes` is the program's own `noise`.
    """
    names = module.names("operands", *extra)
    count = len(program.graph.inputs) - len(program.noise)
    parameters = [names.fresh(program.label(position)) for position in range(count)]
    options = [f'"{program.label(i)}": {parameters[i]}' for i in range(program.arity, count)]
    body = [f"operands = Operands([{', '.join(parameters[: program.arity])}], {{{', '.join(options)}}})"]
    if program.noise:
        body.append(f"draw({', '.join(['operands', str(list(program.noise)), *extra])})")
    return module.define_function("", [*parameters, *extra], [*body, f"return {call}"], decorator)


def by_formulas(module: Module, program: Program, spelling: Spelling) -> str:
    """Defines both formulas, and gives the usual `call` of a runner: that of the helper `run`."""
    functions = forward(module, program.graph, spelling), backward(module, program, spelling)
    return f"run(operands, {', '.join(functions)}, saved={saved(program)})"


def _accumulated(node: Node, term: str, named: dict[Node, str], names: source.Names) -> str:
    if node in named:
        return f"{named[node]} = {named[node]} + {term}"
    named[node] = names.fresh(node.attr)
    return f"{named[node]} = {term}"
