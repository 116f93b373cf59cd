"""The reference evaluator: a graph on NumPy arrays, straight from the primitive table."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.compiler.graph import Graph, Node, Runs, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import PRIMITIVES, REDUCTIONS
from gradsmith.compiler.simplify import lower


def evaluate(graph: Graph, inputs: Sequence[Any], compute: str) -> list[Any]:
    """The outputs in the dtype `compute`. They are not broadcast, and may be the inputs themselves."""
    outputs, order, uses = _ordered(graph)
    uses = uses.copy()
    given = dict(zip(graph.inputs, inputs, strict=True))
    values: dict[Node, Any] = {}
    # A branch that is not taken may overflow or divide by zero.
    with np.errstate(all="ignore"):
        for node in order:
            if node.args:
                function = PRIMITIVES[node.op].value
                assert function is not None
                args = [values[arg] for arg in node.args]
                if node.op in REDUCTIONS:
                    values[node] = _reduced(function, args[0], node.attr, inputs)
                else:
                    values[node] = np.asarray(function(*args))
            else:
                value = np.asarray(given.get(node, node.attr))
                values[node] = value.astype(bool if node.is_condition else compute, copy=False)
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
    return [values[node] for node in outputs]


def _reduced(ufunc: Any, value: Any, runs: Runs, inputs: Sequence[Any]) -> Any:
    whole = np.broadcast_to(value, np.broadcast_shapes(*map(np.shape, inputs)))
    if not whole.size:
        return whole
    if runs.group is None:
        return ufunc.reduce(whole, runs.axes, np.float64, keepdims=True).astype(value.dtype)
    (axis,), length = runs.axes, whole.shape[runs.axes[0]]
    reduced = ufunc.reduceat(whole, np.arange(0, length, runs.group), axis, np.float64)
    return reduced.astype(value.dtype).take(np.arange(length) // runs.group, axis)


@per_graph
def _ordered(graph: Graph) -> tuple[tuple[Node, ...], list[Node], Counter[Node]]:
    """The lowered outputs, every node in the order to compute it, and how often each is read."""
    outputs = lower(graph, [name for name, one in PRIMITIVES.items() if one.value]).outputs
    order = walk(outputs)
    return outputs, order, Counter([*outputs, *(arg for node in order for arg in node.args)])
