"""The expansions of the primitives for number formats.

Their results must have the same bits in every framework, and some frameworks cannot read a float's bits. So
each result here comes from comparisons, and from scaling by powers of two, which rounds nothing.
"""

import math
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradsmith.compiler.graph import Node, apply, const, where

LN2 = math.log(2)
# 2 ** n is zero or infinite in every dtype once n is this far from 0.
_EXPONENT_LIMIT = 1100


class Format(NamedTuple):
    """A small float format, with subnormals."""

    fraction_bits: int
    min_exponent: int  # that of the smallest normal value
    largest: float

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    def rounded(self, x: Node) -> Node:
        x = apply("clip", x, -self.largest, self.largest)
        # A binary search for the power of two at or below abs(x). Subnormals share the lowest.
        unit, size, span = const(2.0**self.min_exponent), abs(x), self.max_exponent - self.min_exponent
        while span:
            higher = unit * 2.0 ** ((span + 1) // 2)
            unit, span = where(size >= higher, higher, unit), span // 2
        # The gap between values would be a denormal for the smallest bfloat16s, so it is never formed.
        steps = 2.0**self.fraction_bits
        return apply("round", x / unit * steps) * (1 / steps) * unit


FORMATS = {
    "e2m1": Format(1, 0, 6.0),
    "e2m3": Format(3, 0, 7.5),
    "e3m2": Format(2, -2, 28.0),
    "e4m3": Format(3, -6, 448.0),
    "e5m2": Format(2, -14, 57344.0),
    "float16": Format(10, -14, 65504.0),
    "bfloat16": Format(7, -126, 255 * 2.0**120),
}


def power_of_two(n: Node) -> Node:
    """2 ** n for a whole n within the limit, by repeated squaring. A library's `pow` need not be exact."""
    result, base, rest = const(1.0), where(n < 0, 0.5, 2), abs(n)
    for _ in range(_EXPONENT_LIMIT.bit_length()):
        half = rest * 0.5
        rest = apply("floor", half)
        result, base = where(half > rest, result * base, result), base * base
    return result


def _limited(x: Node) -> Node:
    """`x` within the limit. NaN becomes a number too."""
    return where(x > -_EXPONENT_LIMIT, where(x < _EXPONENT_LIMIT, x, _EXPONENT_LIMIT), -_EXPONENT_LIMIT)


def exponent(x: Node) -> Node:
    # Some libraries' logarithms take every denormal for the same number.
    is_tiny = abs(x) < 2.0**-100
    size = where(is_tiny, abs(x) * 2.0**64, abs(x))
    # However the logarithm rounds, the nearest power of two is the right one or the next.
    near = apply("round", apply("log", size) * (1 / LN2))
    # The sum also turns -0 into 0.
    return near + where(size < apply("power_of_two", _limited(near)), -1, 0) - where(is_tiny, 64, 0)


def exp2(x: Node) -> Node:
    x = apply("clip", x, -_EXPONENT_LIMIT, _EXPONENT_LIMIT)
    whole = _limited(apply("trunc", x))
    return apply("exp", (x - whole) * LN2) * apply("power_of_two", whole)


def log2(x: Node) -> Node:
    """The exponent, plus the logarithm of a number near 1. That is zero at a power of two."""
    below = apply("exponent", x)
    fraction = x / apply("power_of_two", _limited(below))
    # Zero, infinity and NaN go to the logarithm as they are.
    fraction = where(apply("isfinite", fraction), fraction, x)
    is_high = fraction > math.sqrt(2)
    return where(is_high, below + 1, below) + apply("log", where(is_high, fraction * 0.5, fraction)) * (
        1 / LN2
    )


def nearest(x: Node, *levels: Node) -> Node:
    """The level that is nearest to `x`. `levels` are constants, in rising order."""
    result = where(apply("isnan", x), x, levels[0])
    for low, high in pairwise(levels):
        result = where(x > _boundary(low.attr, high.attr), high, result)
    return result


def _boundary(low: float, high: float) -> Node:
    """The largest number of the compute dtype that is no nearer to `high` than to `low`."""
    single, double = (_midpoint_rounded_down(low, high, dtype) for dtype in (np.float32, np.float64))
    with np.errstate(over="ignore"):
        if float(np.float32(double)) == single:
            return const(double)
    # A graph serves both dtypes. This constant rounds to 1 only in float32.
    return where(apply("eq", 1 + 2.0**-30, 1), single, double)


def _midpoint_rounded_down(low: float, high: float, dtype: type[np.floating]) -> float:
    largest = float(np.finfo(dtype).max)
    middle = sum(Fraction(float(dtype(min(max(level, -largest), largest)))) for level in (low, high)) / 2
    near = dtype(float(middle))
    return float(np.nextafter(near, dtype(-math.inf)) if Fraction(float(near)) > middle else near)
