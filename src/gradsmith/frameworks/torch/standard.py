"""A graph in standard operators alone, written so that torch's own derivative of it is ours.

This is for recorders, whose graphs have no room for a custom backward. A derivative that standard operators
cannot express comes out as NaN or an infinity, never as a plausible number.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.differentiate import Usage, tangents, why_no_slope
from gradsmith.compiler.graph import Graph, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.plan import plan
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.frameworks.torch import portable


@per_graph
def is_native(graph: Graph) -> bool:
    """Whether torch differentiates the graph's plain value as we do, to every order.

    It does if all the primitives are polynomial, or all are unbranched. The two kinds do not mix: torch
    multiplies the zero gradient of a branch not taken by its slope, which may be infinite.
    """
    used = [
        PRIMITIVES.get("mul" if node.op == "div" and node.args[1].op == "const" else node.op)
        for node in walk(graph.outputs)
        if node.args and node.op != "spread"
    ]
    return all(one and one.is_polynomial for one in used) or all(one and one.is_unbranched for one in used)


def evaluate(
    graph: Graph, values: Sequence[Any], moving: Collection[int], compute: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """Like `portable.evaluate`, with a first derivative for the tensors at the positions `moving`.

    Each output is its value, minus a zero that has the right slope.
    """
    if is_native(graph):
        return portable.evaluate(graph, values, compute, device)
    fixed = [value.detach() if isinstance(value, Tensor) else value for value in values]
    results = list(portable.evaluate(graph, fixed, compute, device))
    linear = frozenset(i for i in moving if why_no_slope(graph, frozenset({i})) is None)
    is_curved = _is_curved(graph, linear)
    for position in moving:
        x = values[position].to(compute)
        if position not in linear:
            slopes = dict.fromkeys(range(len(results)), portable.number(math.nan, compute, device))
        else:
            slopes = _slopes(graph, fixed, position, compute, device)
        for output, slope in slopes.items():
            # Subtracting +0 keeps even the sign of a zero result.
            results[output] = results[output] - _zero(x, slope, is_curved)
    return tuple(results)


def _slopes(
    graph: Graph, fixed: Sequence[Any], position: int, compute: torch.dtype, device: torch.device
) -> dict[int, Tensor]:
    """The slope of each output by one input, leaving out those that are zero everywhere."""
    tangent = tangents(graph, (position,))
    live = [i for i, node in enumerate(tangent.outputs) if not (node.op == "const" and node.attr == 0)]
    slopes = portable.evaluate(tangent, [*fixed, 1.0], compute, device) if live else ()
    return {output: slopes[output] for output in live}


def _is_curved(graph: Graph, moving: frozenset[int]) -> bool:
    """Whether a second derivative may be other than zero: then backward needs more than conditions."""
    return not moving.isdisjoint(plan(graph, Usage(moving, full=moving)).saved)


def _zero(x: Tensor, slope: Tensor, is_curved: bool) -> Tensor:
    """+0, with the derivative `-slope`."""
    # At an infinite x the difference is NaN. Masking it also masks its gradient, which a NaN slope spoils.
    moved = (x - x.detach()) * torch.where(x.isfinite() | (slope == 0), slope, math.nan)
    moved = torch.where(moved.isnan(), 0, moved)
    if is_curved:
        # The slope is a constant here. At zero, this has no value and no slope, and an infinite curvature.
        moved = moved + moved**1.5
    # Decomposing an exported program removes every `detach`. The root's slope at zero then makes a NaN.
    return moved.detach().abs().sqrt() - moved
