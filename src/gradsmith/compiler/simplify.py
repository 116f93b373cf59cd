"""Simplification that never changes a result, and lowering to the primitives that a back end has.

Signed zeros, NaN and rounding all count, so `x + 0`, `x * 0` and `(a + b) + c` stay as they are.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from gradsmith.compiler.graph import Graph, Node, const, rewrite, walk, where
from gradsmith.compiler.primitives import PRIMITIVES, passed_through
from gradsmith.errors import GradsmithError


def simplify(roots: Iterable[Node], *, keep_leaves: bool = True) -> tuple[Node, ...]:
    """Merges equal nodes and applies identities.

    With `keep_leaves`, no node loses a leaf. A graph that may still be differentiated needs that, because
    leaves decide the shape that a rule sees.
    """
    merged: dict[object, Node] = {}

    def change(node: Node) -> Node:
        # Two calls stay apart: a rule applied to the sum of their gradients is not the sum of two rules.
        if node.op in ("leaf", "call"):
            return node
        simpler = _fold(node) or _identity(node) or node
        if keep_leaves and simpler.leaves != node.leaves:
            simpler = node
        if simpler in node.args:
            return simpler
        # By repr, so that 0.0 and -0.0 differ, and NaN equals itself.
        key = repr(simpler.attr) if simpler.op == "const" else (simpler.op, simpler.args, simpler.attr)
        return simpler if simpler.op in ("leaf", "call") else merged.setdefault(key, simpler)

    return rewrite(roots, change)


def lower(graph: Graph, native: Collection[str] = ()) -> Graph:
    """The graph's values alone, in basic primitives and the composites in `native`."""

    def is_high(node: Node) -> bool:
        if node.op not in PRIMITIVES:
            return bool(node.args)
        if PRIMITIVES[node.op].reduces and len(node.args) > 1:
            raise GradsmithError(
                f"`{graph.name}` has no derivative of this order: a rule calls an op whose own rule has a "
                f"reduction.\nWrap that call in `gs.stop_gradient`."
            )
        return node.op not in native and PRIMITIVES[node.op].expansion is not None

    def expand(node: Node) -> Node:
        if not is_high(node):
            return node
        if node.op not in PRIMITIVES:
            return passed_through(node) or node
        primitive = PRIMITIVES[node.op]
        assert primitive.expansion is not None
        return primitive.expansion(*node.args, *[node] * primitive.reduces)

    outputs = simplify(graph.outputs, keep_leaves=False)
    while any(is_high(node) for node in walk(outputs)):
        outputs = simplify(rewrite(outputs, expand), keep_leaves=False)
    return Graph(graph.name, graph.inputs, outputs)


def _fold(node: Node) -> Node | None:
    """The constant that `node` is, if one constant is right in both float32 and float64."""
    if not node.args or any(arg.op != "const" for arg in node.args):
        return None
    if node.op == "isnan":
        return const(bool(np.isnan(node.args[0].attr)))
    primitive = PRIMITIVES[node.op]
    if primitive.value is None or not primitive.exact:
        return None
    with np.errstate(all="ignore"):
        narrow, wide = (
            np.asarray(primitive.value(*(_scalar(arg, dtype) for arg in node.args)))
            for dtype in (np.float32, np.float64)
        )
        return const(wide.item()) if wide.astype(narrow.dtype).tobytes() == narrow.tobytes() else None


def _scalar(constant: Node, dtype: type) -> Any:
    return np.asarray(constant.attr).astype(bool if constant.is_condition else dtype)


def _is(node: Node, value: float | bool) -> bool:
    return node.op == "const" and repr(node.attr) == repr(value)


def _identity(node: Node) -> Node | None:
    match node.op, node.args:
        case ("mul" | "div", (a, b)) if _is(b, 1.0):
            return a
        case ("mul", (a, b)) if _is(a, 1.0):
            return b
        case ("sub", (a, b)) if _is(b, 0.0):
            return a
        case ("neg" | "not", (a,)) if a.op == node.op:
            return a.args[0]
        case ("abs", (a,)) if a.op in ("neg", "abs"):
            return abs(a.args[0])
        case ("and" | "or", (a, b)) if a is b or _is(b, node.op == "and") or _is(a, node.op == "or"):
            return a
        case ("and" | "or", (a, b)) if a.op == "const" or b.op == "const":
            return b
        case ("where", (condition, a, b)) if a is b or _is(condition, True):
            return a
        case ("where", (condition, a, b)) if _is(condition, False):
            return b
        case ("where", (condition, a, b)) if condition.op == "not":
            return where(condition.args[0], b, a)
    return None
