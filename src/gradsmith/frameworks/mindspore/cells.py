"""A graph as the source of a MindSpore function, and of the Cell that gives it its gradient.

The source suits every mode, dtype, device and size. It needs only the names in `GLOBALS`, which come from
MindSpore and from `operators`.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

from gradsmith.compiler import source
from gradsmith.compiler.differentiate import Backward, Stage, Usage
from gradsmith.compiler.formula import reduces
from gradsmith.compiler.graph import Graph, Node, leaf, substitute, walk
from gradsmith.compiler.simplify import lower
from gradsmith.compiler.stages import listing as list_stages

_SAME_NAME = "abs sqrt floor ceil round trunc erf erfc sin cos atan"
_MENDED = "exp expm1 log log1p tanh"
DIALECT = source.Dialect(
    {
        **source.OPERATORS,
        **source.REDUCED,
        **{name: f"ops.{name}(a)" for name in _SAME_NAME.split()},
        **{name: f"{name}(a)" for name in _MENDED.split()},
        "and": "ops.logical_and(a, b)",
        "or": "ops.logical_or(a, b)",
        "not": "ops.logical_not(a)",
        "where": "ops.select(a, b, c)",
        "pow": "ops.pow(a, b)",
        "div": "divide(a, b)",
        "fmod": "fmod(a, b)",
    },
    constant="number(a, dtype)",
)
_HELPERS = "number reduced divide fmod rounded spread sum_to zeros_like"
GLOBALS = ("ms", "nn", "ops", *_MENDED.split(), *_HELPERS.split())
RESERVED = frozenset({*GLOBALS, *DIALECT.reserved, "self", "result", "out", "dout", "parts"})


def define(header: str, body: Sequence[str]) -> str:
    """A function or class. Its body may hold others."""
    return "\n    ".join([f"{header}:", *(line for part in body for line in part.splitlines())]) + "\n"


def as_tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def shape_of(tensors: Sequence[str]) -> str:
    """The shape that they broadcast to. Unless it is dynamic, a compiled graph computes nothing for it."""
    if len(tensors) < 2:
        return f"{tensors[0]}.shape" if tensors else "()"
    return reduce("spread({}, {})".format, tensors, "number('0', ms.float32)") + ".shape"


def shapes_of(tensors: Iterable[str]) -> str:
    return ", ".join(f"{tensor}.shape" for tensor in tensors)


def function_source(name: str, graph: Graph, usage: Usage, extra: Sequence[str] = ()) -> str:
    """`name(dtype, result, *inputs, *extra)` computes in `dtype`, and returns new tensors in `result`.

    Each has the shape of all the inputs. `usage` may be empty: what it knows of shapes only saves work.
    """
    parameters, statements, results = listing(graph, usage, source.Names({*RESERVED, name, *extra}))
    returned = as_tuple([f"rounded({result}, result)" for result in results])
    header = f"def {name}(dtype, result, {', '.join([*parameters, *extra])})"
    return define(header, [*statements, f"return {returned}"])


def listing(graph: Graph, usage: Usage, names: source.Names) -> tuple[list[str], list[str], list[str]]:
    """A name for each input, statements that compute in `dtype`, and an expression for each output."""
    parameters = {node: names.fresh(node.attr) for node in graph.inputs}
    outputs = lower(graph, DIALECT.templates).outputs
    order = walk(outputs)
    # A constant is listed as a leaf, whose "name" is the call that makes it from its text.
    constants = {node: leaf("") for node in order if node.op == "const" and not node.is_condition}
    statements, results = source.listing(
        Graph(graph.name, (*graph.inputs, *constants.values()), substitute(outputs, constants)),
        DIALECT,
        [*parameters.values(), *(f"number('{node.attr!r}', dtype)" for node in constants)],
        names,
    )
    for index, node in enumerate(outputs):
        lacking = _lacking(node, graph, usage)
        if not lacking and (not node.args or node in outputs[:index]):
            results[index] += " * number('1', dtype)"
        for other in lacking:
            results[index] = f"spread({results[index]}, {parameters[other]})"
    casts = [f"{name} = ops.cast({name}, dtype)" for node, name in parameters.items() if node in order]
    return [*parameters.values()], [*casts, *statements], list(results)


def cell_source(
    name: str,
    graph: Graph,
    backward: Backward,
    forward: str,
    stages: Sequence[str],
    *,
    bits: Sequence[Node] = (),
    reserved: Sequence[str] = (),
) -> str:
    """A stateless Cell that returns the graph's outputs, and then `bits`, as a tuple.

    `forward` and each of `stages` is a call that returns a tuple, with `{}` for the inputs of its graph.
    In a stage's, `{shapes}` stands for those of the op's operands. `reserved` lists the global names
    that those calls use.
    """
    names = source.Names({*RESERVED, *reserved, name})
    named = {node: names.fresh(node.attr) for node in (*graph.inputs, *backward.dys, *bits)}
    parameters = ", ".join(named[node] for node in graph.inputs)
    body = [f"{named[node]} = dout[{index}]" for index, node in enumerate(backward.dys)]
    body += [f"{named[node]} = out[{index}]" for index, node in enumerate(bits, len(graph.outputs))]
    calls = dict(zip(backward.stages, stages, strict=True))

    def print_stage(stage: Stage, inputs: list[str]) -> source.Listing:
        shapes = [shape_of([named[graph.inputs[position]] for position in like]) for _, like in stage.sums]
        sums = [f"sum_to(parts[{index}], {shape})" for index, shape in enumerate(shapes)]
        call = calls[stage].format(", ".join(inputs), shapes=shapes_of(named[node] for node in graph.inputs))
        return source.Listing([f"parts = {call}"], sums)

    statements, found = list_stages(backward, named, names, print_stage)
    body += statements
    # Graph mode would pass None on as it is, so an input with no gradient gets zeros.
    gradients = [
        f"zeros_like({named[node]})" if gradient == "None" else f"rounded({gradient}, {named[node]}.dtype)"
        for node, gradient in zip(graph.inputs, found, strict=True)
    ]
    methods = [
        define(f"def construct(self, {parameters})", [f"return {forward.format(parameters)}"]),
        define(f"def bprop(self, {parameters}, out, dout)", [*body, f"return {as_tuple(gradients)}"]),
    ]
    return define(f"class {name}(nn.Cell)", ["\n".join(methods)])


def _lacking(output: Node, graph: Graph, usage: Usage) -> list[Node]:
    """The inputs that `output` has to be broadcast against, to have the shape of them all."""
    full = [graph.inputs[position] for position in sorted(usage.full)]
    spans = frozenset() if reduces([output]) else output.leaves
    if full:
        return full[:1] if spans.isdisjoint(full) else []
    shaped = [node for position, node in enumerate(graph.inputs) if position not in usage.scalar]
    return [node for node in shaped if node not in spans]
