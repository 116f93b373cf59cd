"""Square roots and powers."""

from __future__ import annotations

import math
from collections.abc import Callable

from gradsmith.kernels.cpu.maths.exponential import exp, exp_of_sum
from gradsmith.kernels.cpu.maths.floats import copy_sign, exact_product, mul_add
from gradsmith.kernels.cpu.maths.logarithm import log, precise_log
from gradsmith.kernels.cpu.maths.rounding import round_to_even
from gradsmith.kernels.cpu.maths.slow_path import only_lane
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


# The exponents that cost a few instructions, the most usual first. Each keeps the special cases of `power`.
_SIMPLE: dict[float, Callable[[Vec], Vec]] = {
    2: lambda x: x * x,
    1: lambda x: x,
    3: lambda x: x * x * x,
    0.5: lambda x: (x == -math.inf).select(math.inf, sqrt(x + 0.0)),
    -0.5: lambda x: (x == -math.inf).select(0, 1 / sqrt(x + 0.0)),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / x) * (1 / x),
    0: lambda x: x.constant(1),
}


def power_by_scalar(base: Vec, exponent: Vec) -> Vec:
    """`power` for an exponent that is the same in every lane, and so can choose a branch."""
    builder, joined = base.builder, base.builder.append_basic_block()
    results = []
    for value, simple in (*_SIMPLE.items(), (None, lambda x: power(x, exponent))):
        following = joined
        if value is not None:
            taken, following = builder.append_basic_block(), builder.append_basic_block()
            builder.cbranch(only_lane(exponent == value), taken, following)
            builder.position_at_end(taken)
        results.append((simple(base).value, builder.block))
        builder.branch(joined)
        builder.position_at_end(following)
    merged = builder.phi(base.value.type)
    for result, block in results:
        merged.add_incoming(result, block)
    return base.wrap(merged)


def _positive_power(base: Vec, exponent: Vec) -> Vec:
    if base.bits == 32:
        return exp(log(base.to(F64)) * exponent.to(F64)).to(F32)
    high, low = precise_log(base)
    product, lost = exact_product(high, exponent)
    return exp_of_sum(product, mul_add(low, exponent, lost))
