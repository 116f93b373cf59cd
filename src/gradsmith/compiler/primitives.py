"""The primitive table: what each operation means, and its derivative. This is the only place that says so."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradsmith.compiler import formats
from gradsmith.compiler.graph import CONDITIONS, Node, apply, const, where

PerArgument = Callable[..., tuple[Node | None, ...]]


@dataclass(frozen=True)
class Primitive:
    """The record of one operation: every fact about it that a pass or a back end needs.

    A basic primitive has a `value`, and a line in every back end. A composite has an `expansion`, and may
    have a `value` too, for speed.
    """

    arity: int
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
    # Its result is a bool.
    is_condition: bool = False
    # How many of its first arguments are bools.
    conditions: int = 0
    # Each set of arguments in which it is linear, while the other arguments stay fixed.
    linear_in: tuple[tuple[int, ...], ...] = ()
    # Its value is its first argument. It changes only the gradient or the shape.
    passes_through: bool = False
    # Its result is rounded, so a compiler that regroups it with its neighbours changes the last bits.
    rounds: bool = False
    # It is discontinuous, so the last bit of an argument can change the whole result.
    jumps: bool = False
    # It is a polynomial in each branch, so finite arguments never give it an infinite slope.
    is_polynomial: bool = False
    # It has no branch or kink, and a framework's own derivative of it is ours.
    is_unbranched: bool = False
    # It combines a run of elements (`graph.Runs`). Its `value` is then a ufunc, its `dy` is the run's sum,
    # and its `expansion` and `gates` also get the node itself.
    reduces: bool = False

    @property
    def is_logic(self) -> bool:
        """Whether it only combines conditions."""
        return self.conditions == self.arity


def _from_math(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """NumPy has no erf or erfc."""
    each = np.frompyfunc(function, 1, 1)
    return lambda x: np.asarray(each(x), dtype=x.dtype)


def _exponent(x: Any) -> Any:
    size = np.abs(x)
    return np.where((size > 0) & (size < math.inf), (np.frexp(x)[1] - 1).astype(x.dtype), np.log(size))


def _power_of_two(n: Any) -> Any:
    return np.ldexp(np.ones_like(n), n.astype(np.int32))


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


def _polynomial(
    arity: int, value: Callable[..., Any], derivative: PerArgument, *linear_in: tuple[int, ...]
) -> Primitive:
    facts: dict[str, Any] = {"rounds": arity > 1, "is_polynomial": True, "is_unbranched": True}
    return Primitive(arity, value, derivative=derivative, linear_in=linear_in, **facts)


def _step(value: Callable[[Any], Any]) -> Primitive:
    return Primitive(1, value, jumps=True, is_unbranched=True)


def _condition(arity: int, value: Callable[..., Any] | None = None, **facts: Any) -> Primitive:
    return Primitive(arity, value, is_condition=True, is_polynomial=True, is_unbranched=True, **facts)


def _inexact(arity: int, value: Callable[..., Any] | None = None, **facts: Any) -> Primitive:
    return Primitive(arity, value, exact=False, rounds=True, **facts)


def _smooth(value: Callable[[Any], Any], gradient: Callable[[Node, Node, Node], Node]) -> Primitive:
    return _inexact(1, value, derivative=lambda dy, y, x: (gradient(dy, y, x),), is_unbranched=True)


def _passing(arity: int, derivative: PerArgument | None = None) -> Primitive:
    return Primitive(
        arity, expansion=lambda value, *others: value, derivative=derivative, passes_through=True
    )


def reduced_like(reduction: Node, op: str, value: Node) -> Node:
    """Another reduction over the same runs."""
    return Node(op, (value, *reduction.args[1:]), reduction.attr)


def _count(y: Node) -> Node:
    return reduced_like(y, "sum", const(1.0))


def _is_extreme(x: Node, y: Node) -> Node:
    return apply("eq", x, y) | apply("isnan", x)


def _extreme(**facts: Any) -> Primitive:
    def shared(dy: Node, y: Node, x: Node, *like: Node) -> tuple[Node]:
        return (dy / reduced_like(y, "sum", where(_is_extreme(x, y), 1, 0)),)

    return _reduction(derivative=shared, gates=lambda x, *rest: (_is_extreme(x, rest[-1]),), **facts)


def _reduction(**facts: Any) -> Primitive:
    return Primitive(1, exact=False, reduces=True, **facts)


def passed_through(node: Node) -> Node | None:
    """The argument that is the node's value, if it only changes a gradient or a shape."""
    if node.op == "result":
        value: Node = node.args[0].args[node.attr]
        return value
    if node.op == "call":
        return node.args[0] if len(node.attr.values) == 1 else None
    return node.args[0] if node.args and PRIMITIVES[node.op].passes_through else None


PRIMITIVES: dict[str, Primitive] = {
    # Arithmetic
    "add": _polynomial(2, np.add, lambda dy, y, a, b: (dy, dy), (0, 1)),
    "sub": _polynomial(2, np.subtract, lambda dy, y, a, b: (dy, -dy), (0, 1)),
    "mul": _polynomial(2, np.multiply, lambda dy, y, a, b: (dy * b, dy * a), (0,), (1,)),
    "neg": _polynomial(1, np.negative, lambda dy, y, x: (-dy,), (0,)),
    "div": Primitive(
        2,
        np.divide,
        derivative=lambda dy, y, a, b: (dy / b, -(dy * y / b)),
        linear_in=((0,),),
        rounds=True,
        is_unbranched=True,
    ),
    "abs": Primitive(
        1, np.abs, derivative=lambda dy, y, x: (where(x < 0, -dy, dy),), gates=lambda x: (abs(x) > 0,)
    ),
    "sqrt": Primitive(
        1, np.sqrt, derivative=lambda dy, y, x: (dy / (y * 2),), rounds=True, is_unbranched=True
    ),
    "rsqrt": Primitive(
        1,
        expansion=lambda x: 1 / apply("sqrt", x),
        derivative=lambda dy, y, x: (dy * (y / x * -0.5),),
        is_unbranched=True,
    ),
    "fmod": Primitive(
        2, np.fmod, derivative=lambda dy, y, a, b: (dy, dy * apply("round", (y - a) / b)), jumps=True
    ),
    "mod": Primitive(2, expansion=_mod, derivative=lambda dy, y, a, b: (dy, -(dy * apply("floordiv", a, b)))),
    "floordiv": Primitive(2, expansion=_floordiv),
    "pow": _inexact(2, np.power, derivative=_power_derivative, is_unbranched=True),
    "power": _inexact(2, expansion=_power, derivative=_power_derivative, is_unbranched=True),
    # Steps
    "floor": _step(np.floor),
    "ceil": _step(np.ceil),
    "round": _step(np.rint),
    "trunc": _step(np.trunc),
    "sign": Primitive(1, expansion=lambda x: where(x > 0, 1, where(x < 0, -1, abs(x)))),
    # Number formats. Only expansions use `power_of_two`. The levels of `nearest` are further arguments.
    "exponent": Primitive(1, _exponent, formats.exponent, jumps=True),
    "power_of_two": Primitive(1, _power_of_two, formats.power_of_two, jumps=True),
    "nearest": Primitive(1, expansion=formats.nearest),
    **{f"round_{name}": Primitive(1, expansion=one.rounded) for name, one in formats.FORMATS.items()},
    "exp2": _inexact(1, expansion=formats.exp2, derivative=lambda dy, y, x: (dy * (y * formats.LN2),)),
    "log2": _inexact(1, expansion=formats.log2, derivative=lambda dy, y, x: (dy / formats.LN2 / x,)),
    # Conditions
    "lt": _condition(2, np.less),
    "le": _condition(2, np.less_equal),
    "gt": _condition(2, np.greater),
    "ge": _condition(2, np.greater_equal),
    "eq": _condition(2, np.equal),
    "ne": _condition(2, np.not_equal),
    "and": _condition(2, np.logical_and, conditions=2),
    "or": _condition(2, np.logical_or, conditions=2),
    "not": _condition(1, np.logical_not, conditions=1),
    "isnan": _condition(1, expansion=lambda x: apply("ne", x, x)),
    "isfinite": _condition(1, expansion=lambda x: abs(x) < math.inf),
    # Choices
    "where": Primitive(
        3,
        np.where,
        derivative=lambda dy, y, c, a, b: (None, dy, dy),
        gates=lambda c, a, b: (None, c, ~c),
        conditions=1,
        linear_in=((1, 2),),
        is_polynomial=True,
    ),
    "maximum": Primitive(
        2, expansion=_maximum, derivative=_split_at_tie, gates=lambda a, b: (~(a < b), ~(a > b))
    ),
    "minimum": Primitive(
        2, expansion=_minimum, derivative=_split_at_tie, gates=lambda a, b: (~(a > b), ~(a < b))
    ),
    "clip": Primitive(
        3,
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
    "sigmoid": _inexact(
        1, expansion=_sigmoid, derivative=lambda dy, y, x: (dy * (y * apply("sigmoid", -x)),)
    ),
    "softplus": _inexact(
        1,
        expansion=lambda x: _maximum(x, const(0.0)) + apply("log1p", apply("exp", -abs(x))),
        derivative=lambda dy, y, x: (dy * apply("sigmoid", x),),
    ),
    # Reductions
    "sum": _reduction(
        value=np.add, derivative=lambda dy, *rest: (dy,), linear_in=((0,),), is_unbranched=True
    ),
    "mean": _reduction(
        expansion=lambda x, y: reduced_like(y, "sum", x) / _count(y),
        derivative=lambda dy, y, *rest: (dy / _count(y),),
        linear_in=((0,),),
        is_unbranched=True,
    ),
    "amax": _extreme(value=np.maximum),
    "amin": _extreme(expansion=lambda x, y: -reduced_like(y, "amax", -x)),
    # These pass a value through, and change only its gradient or its shape.
    "stop_gradient": _passing(1),
    "surrogate": _passing(2, lambda dy, y, value, like: (None, dy)),
    "spread": _passing(2, lambda dy, y, value, like: (dy, None)),
}

REDUCTIONS = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.reduces)
# The elementwise primitives that every back end spells. Kernels treat reductions apart.
BASIC = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.expansion is None) - REDUCTIONS
CONDITIONS.update(name for name, primitive in PRIMITIVES.items() if primitive.is_condition)
