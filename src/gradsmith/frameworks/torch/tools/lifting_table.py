"""torch's elementwise operators in gradsmith's primitives. torch decomposes the rest into these."""

import math
from collections.abc import Callable
from functools import partial

from gradsmith.compiler.graph import Node, apply, const, where

# What `torch.empty` holds.
UNSET = const(math.nan)

# Operators whose result has the same elements in the same order, or more copies of them.
ALIASES = frozenset(
    {"alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "positive", "resolve_conj"}
    | {"_to_copy", "convert_element_type", "expand", "broadcast_in_dim"}
)
RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"})
# Those that fill a tensor, and the position of the value among their arguments.
FILLS = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "scalar_tensor": 0, "copy": 1}
CONSTANTS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), const(0.0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), const(1.0)),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), UNSET),
}


def number(node: Node) -> Node:
    if node.op == "const" and node.is_condition:
        return const(float(node.attr))
    return where(node, 1, 0) if node.is_condition else node


def condition(node: Node) -> Node:
    if node.op == "where" and [arg.attr for arg in node.args[1:]] == [1, 0]:
        return node.args[0]
    return node if node.is_condition else apply("ne", node, 0)


def choose(mask: Node, chosen: Node, otherwise: Node) -> Node:
    """Memory that was never written may hold anything, so it may as well hold the first thing written."""
    if otherwise is UNSET:
        return number(chosen)
    return where(condition(mask), number(chosen), number(otherwise))


def _scaled(value: Node, factor: Node | None) -> Node:
    return value if factor is None or (factor.op == "const" and factor.attr == 1) else value * factor


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return apply("floordiv", a, b)
    return apply("trunc", a / b) if rounding_mode else a / b


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min is not None and max is not None:
        return apply("clip", x, min, max)
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _round(x: Node, decimals: Node | None = None) -> Node:
    if decimals is None:
        return apply("round", x)
    scale = apply("power", 10, decimals)
    return apply("round", x * scale) / scale


def _cosh(x: Node) -> Node:
    return (apply("exp", x) + apply("exp", -x)) * 0.5


_SAME_NAME = (
    *("mul", "neg", "abs", "sqrt", "rsqrt", "fmod", "floor", "ceil", "trunc", "sign", "maximum", "minimum"),
    *("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isfinite"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "erfc", "sin", "cos", "atan", "sigmoid"),
)
_RENAMED = {"pow": "power", "remainder": "mod", "floor_divide": "floordiv", "sgn": "sign"}

# Each takes floats. A bool has become 0 or 1.
OPERATORS: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in _SAME_NAME},
    **{name: partial(apply, ours) for name, ours in _RENAMED.items()},
    "add": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "round": _round,
    "frac": lambda x: x - apply("trunc", x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x: apply("maximum", x, 0),
    "heaviside": lambda x, at_zero: where(x > 0, 1, where(x < 0, 0, at_zero)),
    "isinf": lambda x: apply("eq", abs(x), math.inf),
    "log10": lambda x: apply("log", x) / math.log(10),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "cosh": _cosh,
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "__lshift__": lambda a, b: a * apply("power", 2, b),
    "bitwise_left_shift": lambda a, b: a * apply("power", 2, b),
    "softshrink_backward": lambda dy, x, width: where(abs(x) > width, dy, 0),
    "where": choose,
    "masked_fill": lambda x, mask, value: choose(mask, value, x),
}

# Each takes conditions. The bitwise ones count only where their result is a bool.
_LOGIC: dict[str, Callable[..., Node]] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "not": lambda a: ~a,
    "xor": lambda a, b: (a | b) & ~(a & b),
}
ON_BOOLS = {
    **{f"{kind}_{name}": build for kind in ("logical", "bitwise") for name, build in _LOGIC.items()},
    "mul": _LOGIC["and"],
    "add": _LOGIC["or"],
}

Draw = Callable[[], Node]


def _normal(draw: Draw) -> Node:
    """By the Box-Muller transform."""
    return apply("sqrt", apply("log1p", -draw()) * -2) * apply("cos", draw() * (2 * math.pi))


def _bernoulli(draw: Draw, tensor: Node, p: Node | None = None) -> Node:
    return draw() < (tensor if p is None else p)


def _uniform(draw: Draw, tensor: Node, low: Node | float = 0.0, high: Node | float = 1.0) -> Node:
    return draw() * apply("sub", high, low) + low


# Each takes a source of uniform noise, then the operator's arguments that are tensors or numbers.
RANDOM: dict[str, Callable[..., Node]] = {
    "rand": lambda draw, *_: draw(),
    "rand_like": lambda draw, *_: draw(),
    "randn": lambda draw, *_: _normal(draw),
    "randn_like": lambda draw, *_: _normal(draw),
    "uniform": _uniform,
    "bernoulli": _bernoulli,
}
