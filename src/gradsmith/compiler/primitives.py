"""The primitive table: what each operation means, and its derivative. This is the only place that says so."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradsmith.compiler.graph import Node, apply, const, where

PerArgument = Callable[..., tuple[Node | None, ...]]


@dataclass(frozen=True)
class Primitive:
    """A basic primitive has a `value`, and a line in every back end. A composite has an `expansion`."""

    # The reference, on NumPy arrays.
    value: Callable[..., Any] | None = None
    # (*args) -> the same value, built from other primitives.
    expansion: Callable[..., Node] | None = None
    # (dy, y, *args) -> a gradient per argument. None for a primitive that is flat wherever it is continuous.
    derivative: PerArgument | None = None
    # (*args) -> per argument, the condition under which it is used at all. Elsewhere its gradient is exactly
    # zero, whatever NaN or infinity the rest of the chain rule multiplies it by.
    gates: PerArgument | None = None
    # Correctly rounded, so every back end gives the same bits.
    exact: bool = True


def _from_math(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """NumPy has no erf or erfc."""
    each = np.frompyfunc(function, 1, 1)
    return lambda x: np.asarray(each(x), dtype=x.dtype)


def _maximum(a: Node, b: Node) -> Node:
    return where((a < b) | apply("isnan", b), b, a)


def _minimum(a: Node, b: Node) -> Node:
    return where((a > b) | apply("isnan", b), b, a)


def _split_at_tie(dy: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    share = where(apply("eq", a, b), dy * 0.5, dy)
    return share, share


def _clip_gates(x: Node, low: Node, high: Node) -> tuple[Node, Node, Node]:
    return (x >= low) & (x <= high), (x < low) & (low <= high), (x > high) | (low > high)


def _sigmoid(x: Node) -> Node:
    small = apply("exp", -abs(x))
    return where(x >= 0, 1, small) / (small + 1)


def _remainder_wraps(remainder: Node, b: Node) -> Node:
    """C's remainder has the dividend's sign, and Python's the divisor's."""
    return ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))


def _mod(a: Node, b: Node) -> Node:
    remainder = apply("fmod", a, b)
    wrapped = where(_remainder_wraps(remainder, b), remainder + b, remainder)
    return where(apply("eq", remainder, 0), where(b < 0, -0.0, 0.0), wrapped)


def _floordiv(a: Node, b: Node) -> Node:
    # floor(a / b) is one too large where the division rounds up to an integer.
    remainder = apply("fmod", a, b)
    quotient = (a - remainder) / b
    quotient = where(_remainder_wraps(remainder, b), quotient - 1, quotient)
    below = apply("floor", quotient)
    whole = where(quotient - below > 0.5, below + 1, below)
    return where(apply("eq", b, 0), a / b, where(apply("eq", quotient, 0), a / b * 0, whole))


_SIMPLE_POWERS: dict[float, Callable[[Node], Node]] = {
    -2: lambda x: (1 / x) * (1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: apply("rsqrt", x),
    0: lambda x: const(1.0),
    0.5: lambda x: apply("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def _power(a: Node, b: Node) -> Node:
    if b.op == "const" and b.attr in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[b.attr](a)
    return apply("pow", a, b)


def _power_derivative(dy: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    # The limits at a = 0 are 0 in both cases, where the formulas give 0 * infinity.
    return (
        where(apply("eq", b, 0), 0, dy * (b * apply("power", a, b - 1))),
        where(apply("eq", a, 0) & (b >= 0), 0, dy * (y * apply("log", a))),
    )


def _erf_slope(x: Node) -> Node:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def _smooth(value: Callable[[Any], Any], gradient: Callable[[Node, Node, Node], Node]) -> Primitive:
    return Primitive(value, derivative=lambda dy, y, x: (gradient(dy, y, x),), exact=False)


PRIMITIVES: dict[str, Primitive] = {
    # Arithmetic
    "add": Primitive(np.add, derivative=lambda dy, y, a, b: (dy, dy)),
    "sub": Primitive(np.subtract, derivative=lambda dy, y, a, b: (dy, -dy)),
    "mul": Primitive(np.multiply, derivative=lambda dy, y, a, b: (dy * b, dy * a)),
    "div": Primitive(np.divide, derivative=lambda dy, y, a, b: (dy / b, -(dy / b * y))),
    "neg": Primitive(np.negative, derivative=lambda dy, y, x: (-dy,)),
    "abs": Primitive(
        np.abs, derivative=lambda dy, y, x: (where(x < 0, -dy, dy),), gates=lambda x: (abs(x) > 0,)
    ),
    "sqrt": Primitive(np.sqrt, derivative=lambda dy, y, x: (dy / (y * 2),)),
    "rsqrt": Primitive(
        expansion=lambda x: 1 / apply("sqrt", x), derivative=lambda dy, y, x: (dy * (y / x * -0.5),)
    ),
    "fmod": Primitive(np.fmod, derivative=lambda dy, y, a, b: (dy, dy * apply("round", (y - a) / b))),
    "mod": Primitive(expansion=_mod, derivative=lambda dy, y, a, b: (dy, -(dy * apply("floordiv", a, b)))),
    "floordiv": Primitive(expansion=_floordiv),
    "pow": Primitive(np.power, derivative=_power_derivative, exact=False),
    "power": Primitive(expansion=_power, derivative=_power_derivative, exact=False),
    # Steps
    "floor": Primitive(np.floor),
    "ceil": Primitive(np.ceil),
    "round": Primitive(np.rint),
    "trunc": Primitive(np.trunc),
    "sign": Primitive(expansion=lambda x: where(x > 0, 1, where(x < 0, -1, abs(x)))),
    # Conditions
    "lt": Primitive(np.less),
    "le": Primitive(np.less_equal),
    "gt": Primitive(np.greater),
    "ge": Primitive(np.greater_equal),
    "eq": Primitive(np.equal),
    "ne": Primitive(np.not_equal),
    "and": Primitive(np.logical_and),
    "or": Primitive(np.logical_or),
    "not": Primitive(np.logical_not),
    "isnan": Primitive(expansion=lambda x: apply("ne", x, x)),
    "isfinite": Primitive(expansion=lambda x: abs(x) < math.inf),
    # Choices
    "where": Primitive(
        np.where, derivative=lambda dy, y, c, a, b: (None, dy, dy), gates=lambda c, a, b: (None, c, ~c)
    ),
    "maximum": Primitive(
        expansion=_maximum, derivative=_split_at_tie, gates=lambda a, b: (~(a < b), ~(a > b))
    ),
    "minimum": Primitive(
        expansion=_minimum, derivative=_split_at_tie, gates=lambda a, b: (~(a > b), ~(a < b))
    ),
    "clip": Primitive(
        expansion=lambda x, low, high: _minimum(_maximum(x, low), high),
        derivative=lambda dy, y, x, low, high: (dy, dy, dy),
        gates=_clip_gates,
    ),
    # Smooth functions
    "exp": _smooth(np.exp, lambda dy, y, x: dy * y),
    "expm1": _smooth(np.expm1, lambda dy, y, x: dy * apply("exp", x)),
    "log": _smooth(np.log, lambda dy, y, x: dy / x),
    "log1p": _smooth(np.log1p, lambda dy, y, x: dy / (x + 1)),
    "tanh": _smooth(np.tanh, lambda dy, y, x: dy * (1 - y * y)),
    "erf": _smooth(_from_math(math.erf), lambda dy, y, x: dy * _erf_slope(x)),
    "erfc": _smooth(_from_math(math.erfc), lambda dy, y, x: -(dy * _erf_slope(x))),
    "sin": _smooth(np.sin, lambda dy, y, x: dy * apply("cos", x)),
    "cos": _smooth(np.cos, lambda dy, y, x: -(dy * apply("sin", x))),
    "atan": _smooth(np.arctan, lambda dy, y, x: dy / (x * x + 1)),
    "sigmoid": Primitive(
        expansion=_sigmoid, derivative=lambda dy, y, x: (dy * (y * apply("sigmoid", -x)),), exact=False
    ),
    "softplus": Primitive(
        expansion=lambda x: _maximum(x, const(0.0)) + apply("log1p", apply("exp", -abs(x))),
        derivative=lambda dy, y, x: (dy * apply("sigmoid", x),),
        exact=False,
    ),
    # These pass a value through, and change only its gradient or its shape.
    "stop_gradient": Primitive(expansion=lambda x: x),
    "surrogate": Primitive(
        expansion=lambda value, like: value, derivative=lambda dy, y, value, like: (None, dy)
    ),
    "spread": Primitive(
        expansion=lambda value, like: value, derivative=lambda dy, y, value, like: (dy, None)
    ),
}

BASIC = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.value is not None)
