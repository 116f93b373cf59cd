"""The functions that an op is written with. They work in an op or a rule, on traced values and numbers."""

import math
from typing import Any, TypeAlias

from gradsmith.language.scope import current
from gradsmith.language.value import TracedValue, compute

Real = TracedValue | float
# For an op's own signature: a traced value inside it, and any framework's tensor or a number outside.
Tensor: TypeAlias = Any


def where(condition: Real, a: Real, b: Real) -> TracedValue:
    """`a` where the condition holds, else `b`. The other branch leaks no NaN or infinity into a gradient."""
    return compute("where", condition, a, b)


def maximum(a: Real, b: Real) -> TracedValue:
    """The larger, or NaN if either is. At a tie each gets half the gradient."""
    return compute("maximum", a, b)


def minimum(a: Real, b: Real) -> TracedValue:
    """The smaller, or NaN if either is. At a tie each gets half the gradient."""
    return compute("minimum", a, b)


def clip(x: Real, low: Real, high: Real) -> TracedValue:
    """minimum(maximum(x, low), high). On both edges the gradient goes to `x`, not to the bound."""
    return compute("clip", x, low, high)


def surrogate(value: Real, like: Real) -> TracedValue:
    """Exactly the value of `value`, with exactly the gradient of `like`."""
    return compute("surrogate", value, like)


def uniform() -> TracedValue:
    """Noise in [0, 1) for each element, from the framework's generator. A rule sees its forward's draws."""
    scope = current()
    scope.grow(1)
    return TracedValue(scope.draw(scope.inputs))


def normal() -> TracedValue:
    """Standard normal noise for each element, under the rules of `uniform`."""
    scope = current()
    radius, angle = (TracedValue(scope.draw(scope.inputs, name)) for name in ("radius_noise", "angle_noise"))
    # The Box-Muller transform of two uniform draws. The difference is exact, and never zero.
    return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle)


def sign(x: Real) -> TracedValue:
    """+1 above zero, -1 below, 0 at zero and NaN at NaN. Its gradient is zero."""
    return compute("sign", x)


def floor(x: Real) -> TracedValue:
    """The nearest integer not above `x`. Its gradient is zero."""
    return compute("floor", x)


def ceil(x: Real) -> TracedValue:
    """The nearest integer not below `x`. Its gradient is zero."""
    return compute("ceil", x)


def round(x: Real) -> TracedValue:
    """The nearest integer, and the even one at a tie. Its gradient is zero."""
    return compute("round", x)


def trunc(x: Real) -> TracedValue:
    """`x` rounded towards zero. Its gradient is zero."""
    return compute("trunc", x)


def sqrt(x: Real) -> TracedValue:
    """The square root."""
    return compute("sqrt", x)


def rsqrt(x: Real) -> TracedValue:
    """1 / sqrt(x)."""
    return compute("rsqrt", x)


def exp(x: Real) -> TracedValue:
    """e ** x."""
    return compute("exp", x)


def expm1(x: Real) -> TracedValue:
    """exp(x) - 1, accurate near zero."""
    return compute("expm1", x)


def log(x: Real) -> TracedValue:
    """The natural logarithm."""
    return compute("log", x)


def log1p(x: Real) -> TracedValue:
    """log(1 + x), accurate near zero."""
    return compute("log1p", x)


def tanh(x: Real) -> TracedValue:
    """The hyperbolic tangent."""
    return compute("tanh", x)


def sigmoid(x: Real) -> TracedValue:
    """1 / (1 + exp(-x)), without overflow."""
    return compute("sigmoid", x)


def softplus(x: Real) -> TracedValue:
    """log(1 + exp(x)), without overflow."""
    return compute("softplus", x)


def erf(x: Real) -> TracedValue:
    """The error function."""
    return compute("erf", x)


def erfc(x: Real) -> TracedValue:
    """1 - erf(x), accurate in the tail."""
    return compute("erfc", x)


def sin(x: Real) -> TracedValue:
    """The sine, in radians."""
    return compute("sin", x)


def cos(x: Real) -> TracedValue:
    """The cosine, in radians."""
    return compute("cos", x)


def atan(x: Real) -> TracedValue:
    """The arctangent, in radians."""
    return compute("atan", x)


def isnan(x: Real) -> TracedValue:
    """True where `x` is NaN."""
    return compute("isnan", x)


def isfinite(x: Real) -> TracedValue:
    """True where `x` is neither infinite nor NaN."""
    return compute("isfinite", x)


def stop_gradient(x: Real) -> TracedValue:
    """The value of `x`, with no gradient."""
    return compute("stop_gradient", x)
