"""exp and the functions built on it. All write their exponent as n log(2) + r, with |r| <= log(2) / 2."""

from __future__ import annotations

import math

from gradsmith.kernels.cpu.maths.constants import ERF, ERFC, EXP, LN2_PIECES
from gradsmith.kernels.cpu.maths.floats import (
    BIAS,
    at_least,
    at_most,
    copy_sign,
    evaluate,
    exact_product,
    exact_sum,
    mul_add,
    nearest_integer,
    power_of_two,
)
from gradsmith.kernels.cpu.vector import Vec

_LOG2_E = 1 / math.log(2)

# Beyond these, each function has reached its limit in floating point.
_EXP_IS_ZERO = {32: -110, 64: -750}
_EXP_IS_INFINITE = {32: 89, 64: 710}
_EXPM1_IS_MINUS_ONE = -40
_TANH_IS_ONE = {32: 10, 64: 20}
_ERFC_IS_ZERO = {32: 10.5, 64: 27.5}


def exp(x: Vec) -> Vec:
    r, exponent = _reduce(_clamp(x), 2 * BIAS[x.bits])
    return _scale_in_two_steps(_exp_near_zero(r), exponent)


def exp_of_sum(high: Vec, low: Vec) -> Vec:
    """exp(high + low), so close before its last rounding that a representable result comes out exactly."""
    clamped = _clamp(high)
    n, exponent = nearest_integer(clamped, _LOG2_E, 2 * BIAS[high.bits])
    ln2_high, ln2_low = LN2_PIECES[high.bits]
    r_high = mul_add(n, -ln2_high, clamped)
    r_low = mul_add(n, -ln2_low, (clamped == high).select(low, 0))
    r = r_high + r_low
    leading, lost = exact_sum(r.constant(1), r_high)
    return _scale_in_two_steps(leading + mul_add(r * r, evaluate(EXP, r), lost + r_low), exponent)


def exp2_of_whole(n: Vec) -> Vec:
    limit = 2 * BIAS[n.bits] - 2
    _, exponent = nearest_integer(at_most(at_least(n, -limit), limit), 1, 2 * BIAS[n.bits])
    return _scale_in_two_steps(n.constant(1), exponent)


def expm1(x: Vec) -> Vec:
    clamped = at_most(at_least(x, _EXPM1_IS_MINUS_ONE), _EXP_IS_INFINITE[x.bits])
    # Work on half the result, since 2^n overflows a little before the result does.
    r, exponent = _reduce(clamped, BIAS[x.bits] - 1)
    scale = power_of_two(exponent)
    half = mul_add(scale, _expm1_near_zero(r), scale - 0.5)
    return (abs(x) < 2.0**-60).select(x, half + half)


def tanh(x: Vec) -> Vec:
    size = at_most(abs(x), _TANH_IS_ONE[x.bits])
    grown = _moderate_expm1(size + size)
    return copy_sign(grown / (grown + 2), x)


def erf(x: Vec) -> Vec:
    size = at_most(abs(x), ERF[x.bits].interval[1])
    log_erfc = mul_add(-size, evaluate(ERF, size), -size)
    return copy_sign(_moderate_expm1(log_erfc), x)


def erfc(x: Vec) -> Vec:
    size = at_most(abs(x), _ERFC_IS_ZERO[x.bits])
    slope = evaluate(ERFC, (size - 3) / (size + 3))
    divisor = mul_add(size, 2, mul_add(size, slope, 1))
    # Rounding the square would cost the tail as many ULP as the square is large.
    square, lost = exact_product(-size, size)
    headroom = 80  # Keeps the scale normal when the result is denormal.
    r, exponent = _reduce(square, BIAS[x.bits] + headroom)
    tail = _exp_near_zero(r + lost) / divisor * power_of_two(exponent) * 2.0**-headroom
    return (x < 0).select(2 - tail, tail)


def _clamp(x: Vec) -> Vec:
    return at_most(at_least(x, _EXP_IS_ZERO[x.bits]), _EXP_IS_INFINITE[x.bits])


def _reduce(x: Vec, offset: int) -> tuple[Vec, Vec]:
    """r, and an integer whose low bits hold n + offset."""
    n, exponent = nearest_integer(x, _LOG2_E, offset)
    for piece in LN2_PIECES[x.bits]:
        x = mul_add(n, -piece, x)
    return x, exponent


def _exp_near_zero(r: Vec) -> Vec:
    return mul_add(mul_add(evaluate(EXP, r), r, 1), r, 1)


def _expm1_near_zero(r: Vec) -> Vec:
    return mul_add(evaluate(EXP, r) * r, r, r)


def _moderate_expm1(x: Vec) -> Vec:
    """For arguments whose 2^n is a normal number. The sign of zero is lost."""
    r, exponent = _reduce(x, BIAS[x.bits])
    scale = power_of_two(exponent)
    return mul_add(scale, _expm1_near_zero(r), scale - 1)


def _scale_in_two_steps(x: Vec, twice_biased_exponent: Vec) -> Vec:
    """Each half of the exponent is in range even where the result is denormal or infinite."""
    half = twice_biased_exponent.lshr(1)
    return x * power_of_two(half) * power_of_two(twice_biased_exponent - half)
