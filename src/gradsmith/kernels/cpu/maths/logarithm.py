"""Logarithms. All write their argument as 2^k (1 + f), with f in [-1/4, 1/2).

Then log(1 + f) = 2 atanh(s), where s = f / (2 + f) is at most 1/5 in size.
"""

from __future__ import annotations

import math

from gradsmith.kernels.cpu.maths.constants import LN2_PIECES, LOG, LOG_TAIL, TWO_THIRDS_PIECES
from gradsmith.kernels.cpu.maths.floats import (
    BIAS,
    FRACTION_BITS,
    evaluate,
    exact_product,
    exact_sum,
    mul_add,
)
from gradsmith.kernels.cpu.vector import I32, Vec

# A number as an unevaluated sum of two floats, the larger first.
Pair = tuple[Vec, Vec]


def log(x: Vec) -> Vec:
    k, f = _decompose(x)
    return _with_edges(mul_add(k, math.log(2), _log1p_near_zero(f)), x)


def log1p(x: Vec) -> Vec:
    total = x + 1
    shift = 0 - _exponent_field(total)
    # f = x 2^-k - (1 - 2^-k) keeps the bits of x that the sum lost. 2^-k itself could be denormal.
    four_scales = (x.constant(4).as_integer() + shift).as_float()
    f = (x.as_integer() + shift).as_float() - mul_add(four_scales, -0.25, 1)
    # Multiplying -k by -log(2) makes -0 when k is 0, and adding that keeps the sign of a zero.
    return _with_edges(mul_add(_field_to_float(shift, x), -math.log(2), _log1p_near_zero(f)), total)


def exponent(x: Vec) -> Vec:
    k, f = _decompose(abs(x))
    return _with_edges((f < 0).select(k - 1, k), abs(x))


def precise_log(x: Vec) -> Pair:
    """log(x) of a float64 to about 63 bits, which pow needs since it multiplies the error by up to 745."""
    k, f = _decompose(x)
    divisor, divisor_low = exact_sum(f.constant(2), f)
    s_high = f / divisor
    product, lost = exact_product(s_high, divisor)
    s = s_high, ((f - product) - lost - s_high * divisor_low) / divisor
    square = _multiply(s, s)
    two_thirds, two_thirds_low = map(f.constant, TWO_THIRDS_PIECES)
    series = exact_sum(two_thirds, mul_add(square[0], evaluate(LOG_TAIL, square[0]), two_thirds_low))
    series = _add((f.constant(2), f.constant(0)), _multiply(square, series))
    ln2_high, ln2_low = LN2_PIECES[64]
    high, low = exact_sum(*_add((k * ln2_high, k * ln2_low), _multiply(s, series)))
    return _with_edges(high, x), low


def _multiply(a: Pair, b: Pair) -> Pair:
    high, lost = exact_product(a[0], b[0])
    return high, mul_add(a[0], b[1], mul_add(a[1], b[0], lost))


def _add(large: Pair, small: Pair) -> Pair:
    high, lost = exact_sum(large[0], small[0])
    return high, lost + small[1] + large[1]


def _decompose(x: Vec) -> tuple[Vec, Vec]:
    """k and f, as floats."""
    places = FRACTION_BITS[x.bits] + 1
    is_denormal = x < 2.0 ** (1 - BIAS[x.bits])
    normal = is_denormal.select(x * 2.0**places, x)
    field = _exponent_field(normal)
    k = _field_to_float(field, x) - is_denormal.select(x.constant(places), 0)
    return k, (normal.as_integer() - field).as_float() - 1


def _exponent_field(x: Vec) -> Vec:
    """k, in the bits where a float keeps its exponent."""
    return (x.as_integer() - x.constant(0.75).as_integer()) & (-1 << FRACTION_BITS[x.bits])


def _field_to_float(field: Vec, like: Vec) -> Vec:
    # Before AVX-512, x86 shifts and converts signed vectors only in 32-bit lanes.
    extra = field.bits - 32
    top = field.lshr(extra).to(I32) if extra else field
    return (top >> (FRACTION_BITS[field.bits] - extra)).to(like.element)


def _log1p_near_zero(f: Vec) -> Vec:
    # 2 s = f - s f, so the leading term is exact and the error of s reaches only the correction.
    s = f / (f + 2)
    square = s * s
    return mul_add(-s, mul_add(-square, evaluate(LOG, square), f), f)


def _with_edges(result: Vec, x: Vec) -> Vec:
    result = (x == 0).select(-math.inf, (x < math.inf).select(result, x))
    return (x < 0).select(-1, result.as_integer()).as_float()  # All ones is a NaN.
