"""A graph's primitives as vector instructions."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping

from llvmlite import ir

from gradsmith.compiler.graph import Node, walk
from gradsmith.kernels.cpu.code import Code
from gradsmith.kernels.cpu.maths import FUNCTIONS
from gradsmith.kernels.cpu.maths.power import power_by_scalar
from gradsmith.kernels.cpu.vector import Vec

INSTRUCTIONS: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Vec.select,
    **FUNCTIONS,
}

# Roughly in instructions, where not 1.
_COSTS = {
    **dict.fromkeys(FUNCTIONS, 25),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), 1),
    "div": 4,
    "sqrt": 4,
    "exponent": 12,
    "power_of_two": 10,
    "pow": 100,
    "fmod": 50,
}


def cost(outputs: Iterable[Node]) -> int:
    """The work for each element, of a lowered graph."""
    return sum(_COSTS.get(node.op, 1) for node in walk(outputs) if node.args)


def emit(
    code: Code,
    outputs: Iterable[Node],
    given: Mapping[Node, Callable[[], Vec]],
    element: ir.Type,
    lanes: int,
    scalars: Collection[Node] = (),
) -> dict[Node, Vec]:
    """A vector for each node that `outputs` need. Those in `given` are fetched at their first use.

    `scalars` are the nodes that have one value for all elements, which is not known until the kernel runs.
    """
    values: dict[Node, Vec] = {}
    any_float = code.vector(ir.Constant(ir.VectorType(element, lanes), ir.Undefined))
    for node in walk(outputs, lambda node: () if node in given else node.args):
        if node in given:
            values[node] = given[node]()
        elif node.op == "pow" and node.args[1] in scalars:
            values[node] = power_by_scalar(*(values[arg] for arg in node.args))
        elif node.op != "const":
            values[node] = INSTRUCTIONS[node.op](*(values[arg] for arg in node.args))
        elif node.is_condition:
            values[node] = code.integers([node.attr] * lanes, ir.IntType(1))
        else:
            values[node] = any_float.constant(node.attr)
    return values
