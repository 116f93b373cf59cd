"""torch's operators in gradsmith's primitives. torch decomposes the rest into these."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from gradsmith.compiler.formats import FORMATS
from gradsmith.compiler.graph import Node, apply, const, where

# What `torch.empty` holds.
UNSET = const(math.nan)

# Operators whose result has the same elements in the same order.
ALIASES = frozenset(
    {"alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "positive", "resolve_conj"}
    | {"_to_copy", "convert_element_type"}
)
EXPANDS = frozenset({"expand", "broadcast_in_dim"})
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
    "__rshift__": lambda a, b: apply("floor", a / apply("power", 2, b)),
    "bitwise_right_shift": lambda a, b: apply("floor", a / apply("power", 2, b)),
    "copysign": lambda a, b: where((b < 0) | (1 / b < 0), -abs(a), abs(a)),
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

# (the name of one of our reductions, a value) -> that reduction, over the operator's axes.
Over = Callable[[str, Node], Node]


def _variance(over: Over, x: Node, correction: float | None = None, **_: Any) -> Node:
    centred = x - over("mean", x)
    lost = 1 if correction is None else correction
    return over("sum", centred * centred) / (over("sum", const(1.0)) - lost)


def _norm(over: Over, x: Node, ord: float = 2, **_: Any) -> Node:
    if math.isinf(ord):
        return over("amax" if ord > 0 else "amin", abs(x))
    if ord == 0:
        return over("sum", number(condition(x)))
    return apply("power", over("sum", apply("power", abs(x), ord)), 1 / ord)


def _plain(ours: str) -> Callable[..., list[Node]]:
    return lambda over, x, **_: [over(ours, x)]


# Each takes an `Over`, its operand and its other arguments by name, and gives its results that are values.
REDUCTIONS: dict[str, Callable[..., list[Node]]] = {
    **{name: _plain(name) for name in ("sum", "mean", "amax", "amin")},
    "max": _plain("amax"),
    "min": _plain("amin"),
    "any": lambda over, x, **_: [over("amax", number(condition(x)))],
    "all": lambda over, x, **_: [over("amin", number(condition(x)))],
    "aminmax": lambda over, x, **_: [over("amin", x), over("amax", x)],
    "var": lambda over, x, **named: [_variance(over, x, **named)],
    "std": lambda over, x, **named: [apply("sqrt", _variance(over, x, **named))],
    "var_mean": lambda over, x, **named: [_variance(over, x, **named), over("mean", x)],
    "linalg_vector_norm": lambda over, x, **named: [_norm(over, x, **named)],
}


def wrapped(x: Node, dtype: torch.dtype) -> Node:
    """A whole number as an integer of 8 or 16 bits holds it, which overflows by wrapping round."""
    least, count = torch.iinfo(dtype).min, 1 << torch.iinfo(dtype).bits
    return x - apply("floor", (x - least) / count) * count


NARROW = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


def narrowed(x: Node, dtype: torch.dtype) -> Node:
    """A cast to a narrow float. Our rounding saturates, and torch's may overflow to infinity or NaN."""
    rounded = apply(f"round_{NARROW[dtype]}", x)
    limit, at_limit, beyond = _overflow(dtype)
    if math.isfinite(beyond):
        return rounded
    return where(abs(x) > limit if math.isfinite(at_limit) else abs(x) >= limit, x * beyond, rounded)


@cache
def _overflow(dtype: torch.dtype) -> tuple[float, float, float]:
    """The number half a step above the largest, and what torch makes of it and of infinity."""
    format = FORMATS[NARROW[dtype]]
    limit = format.largest + 2.0 ** (format.max_exponent - format.fraction_bits - 1)
    at_limit, beyond = torch.tensor([limit, math.inf], device="cpu").to(dtype).float().tolist()
    return limit, at_limit, beyond


NoiseSource = Callable[[], Node]


def _normal(draw: NoiseSource) -> Node:
    """By the Box-Muller transform."""
    return apply("sqrt", apply("log1p", -draw()) * -2) * apply("cos", draw() * (2 * math.pi))


def _bernoulli(draw: NoiseSource, tensor: Node, p: Node | None = None) -> Node:
    return draw() < (tensor if p is None else p)


def _uniform(draw: NoiseSource, tensor: Node, low: Node | float = 0.0, high: Node | float = 1.0) -> Node:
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
