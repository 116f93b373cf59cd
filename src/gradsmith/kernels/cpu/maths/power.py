"""Square roots and powers."""

from __future__ import annotations

import math

from gradsmith.kernels.cpu.maths.exponential import exp, exp_of_sum
from gradsmith.kernels.cpu.maths.floats import copy_sign, exact_product, mul_add
from gradsmith.kernels.cpu.maths.logarithm import log, precise_log
from gradsmith.kernels.cpu.maths.rounding import round_to_even
from gradsmith.kernels.cpu.vector import F32, F64, Vec


def sqrt(x: Vec) -> Vec:
    return x.intrinsic("sqrt")


def power(base: Vec, exponent: Vec) -> Vec:
    """With the special cases of C's pow."""
    size = abs(base)
    result = ((size == 1) | (exponent == 0)).select(1, _positive_power(size, exponent))
    is_whole = round_to_even(exponent) == exponent
    half = exponent * 0.5
    result = (is_whole & (round_to_even(half) != half)).select(copy_sign(result, base), result)
    return ((base < 0) & (base > -math.inf) & ~is_whole).select(math.nan, result)


def _positive_power(base: Vec, exponent: Vec) -> Vec:
    if base.bits == 32:
        return exp(log(base.to(F64)) * exponent.to(F64)).to(F32)
    high, low = precise_log(base)
    product, lost = exact_product(high, exponent)
    return exp_of_sum(product, mul_add(low, exponent, lost))
