"""Fences: identity operations that keep a framework's graph compiler from changing what an op means.

XLA and TensorFlow's Grappler turn `x / c` into a product and regroup arithmetic, and XLA fuses a product into
a sum. They may do so in one of forward and backward and not in the other, which then disagree on a
condition. Each rewrite matches an operation together with its arguments, so hiding the arguments stops it.
"""

import math
import re

from gradsmith.compiler.graph import Graph, Node, apply, walk, where
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.compiler.simplify import lower
from gradsmith.compiler.source import Dialect


def fenced(dialect: Dialect) -> Dialect:
    """The dialect, with two more functions for its user to supply.

    `fence(a)` is `a`, and `divisor(b, a)` is `b` wherever the dividend `a` is not NaN. The compiler must see
    through neither, and must not be able to tell that a divisor is one number for many elements.
    """
    templates = {
        name: re.sub(r"\b[ab]\b", r"fence(\g<0>)", text) if PRIMITIVES[name].rounds else text
        for name, text in dialect.templates.items()
    }
    return Dialect({**templates, "div": "fence(a) / divisor(b, a)"}, dialect.constant, dialect.outline)


def mended_for_xla(graph: Graph, dialect: Dialect) -> Graph:
    """The graph's values, with an accurate tanh and no fused multiply-add before a condition or a jump.

    LLVM does the fusing, and sees through any fence that is free. This one can cost a pass over memory, so
    it stands only where the last bit can change a decision.
    """
    outputs = lower(graph, dialect.templates).outputs
    order = walk(outputs)
    deciding = set(
        walk(node for node in order if node.is_condition or (node.args and PRIMITIVES[node.op].jumps))
    )
    new: dict[Node, Node] = {}
    for node in order:
        args = [new[arg] for arg in node.args]
        if node in deciding and node.op in ("add", "sub"):
            args = [_rounded_first(arg) for arg in args]
        new[node] = (
            _tanh(*args) if node.op == "tanh" else Node(node.op, tuple(args), node.attr) if args else node
        )
    return Graph(graph.name, graph.inputs, tuple(new[output] for output in outputs))


def _rounded_first(term: Node) -> Node:
    # An input may be a product too, in the caller's code.
    return where(apply("eq", term, term), term, math.nan) if term.op in ("mul", "neg", "leaf") else term


def _tanh(x: Node) -> Node:
    """XLA's own is up to 4 ULP off next to 1, where the gradient, 1 - y * y, has few bits to spare.

    Doubling the angle shrinks that error, and costs less than an `exp`.
    """
    is_small = abs(x) < 1
    t = apply("tanh", where(is_small, x, x * 0.5))
    gap = (1 - abs(t)) * (1 - abs(t)) / (t * t + 1)
    return where(is_small, t, where(x < 0, gap - 1, 1 - gap))
