"""Graphs as source in MXNet's built-in operators, for NDArrays and Symbols alike. This needs no MXNet.

MXNet has no sound way to give built-in operators another backward. So the source computes each input's slope
beside the value, and `operators.with_slope` makes it the gradient. That is right for rules linear in `dy`.
"""

from collections.abc import Sequence

from gradsmith.compiler.differentiate import nonlinear_rule, tangents, why_no_slope
from gradsmith.compiler.graph import Graph, const, substitute
from gradsmith.compiler.source import Dialect
from gradsmith.errors import GradsmithError

_SAME_NAME = "abs sqrt floor ceil trunc exp expm1 log log1p tanh erf sin cos"
# Symbols have no `&`, and MKLDNN's `a + b` loses the sign of a zero, so binary operators go by name.
_BINARY = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "pow": "power",
    "lt": "lesser",
    "le": "lesser_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "and": "logical_and",
    "or": "logical_or",
}
# Besides operators.py, the source reads `F`, `dtype`, and `number`, which makes a value of a Python float.
DIALECT = Dialect(
    {
        **{name: f"F.{name}(a)" for name in _SAME_NAME.split()},
        **{name: f"F.broadcast_{own}(a, b)" for name, own in _BINARY.items()},
        "neg": "F.negative(a)",
        "not": "F.logical_not(a)",
        "atan": "F.arctan(a)",
        "where": "F.where(a, b, c)",
        "round": "rint(F, a)",
        "fmod": "fmod(F, a, b)",
        "sum": "reduced(F, 'sum', a, b, c, dtype)",
        "amax": "reduced(F, 'amax', a, b, c, dtype)",
        "erfc": "erfc(F, a, dtype)",
    },
    constant="number(a)",
)


def with_slopes(graph: Graph, positions: Sequence[int]) -> Graph:
    """The graph's outputs, then for each of `positions` the slope of every output in that input."""
    outputs = list(graph.outputs)
    for position in positions:
        if nonlinear_rule(graph, frozenset({position})) is None and (
            cause := why_no_slope(graph, frozenset({position}))
        ):
            raise GradsmithError(
                f"{cause}, so MXNet's built-in operators cannot express it.\n"
                f"Call the op itself on the CPU, and call its `vjp` only outside `autograd.record()`."
            )
        moved = tangents(graph, (position,))
        outputs += substitute(moved.outputs, {moved.inputs[-1]: const(1.0)})
    return Graph(graph.name, graph.inputs, tuple(outputs))
