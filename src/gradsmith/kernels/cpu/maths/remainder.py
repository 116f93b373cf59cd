"""The exact remainder of a division that rounds towards zero."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradsmith.kernels.cpu.maths.floats import (
    FRACTION_BITS,
    at_least,
    at_most,
    copy_sign,
    has_fma,
    mul_add,
    power_of_two,
)
from gradsmith.kernels.cpu.maths.rounding import trunc
from gradsmith.kernels.cpu.maths.slow_path import integer_parts, repeat, replace_where
from gradsmith.kernels.cpu.vector import F64, Vec


def fmod(dividend: Vec, divisor: Vec) -> Vec:
    a, b = abs(dividend), abs(divisor)
    is_valid = (a < math.inf) & (b > 0)
    if has_fma(a):
        # A small quotient is right or one too large, and either way the fused remainder is exact.
        quotient = trunc(a / b)
        rest = mul_add(-quotient, b, a)
        rest, is_hard = (rest < 0).select(rest + b, rest), quotient > 2.0 ** FRACTION_BITS[a.bits]
    else:
        rest, is_hard = a, a >= b
    (rest,) = replace_where(is_hard & is_valid, [rest], _long_division, a, b)
    return is_valid.select(copy_sign((a < b).select(a, rest), dividend), math.nan)


def _long_division(a: Vec, b: Vec) -> Sequence[Vec]:
    """For a >= b > 0. Each step brings down the 11 bits that fit above a float64's 53."""
    (digits, a_exponent), (modulus, b_exponent) = integer_parts(a.to(F64)), integer_parts(b.to(F64))
    modulus = at_least(modulus, 1)

    def step(rest: Vec, remaining: Vec) -> tuple[Vec, Sequence[Vec]]:
        places = at_most(remaining, 11)
        rest = rest.wrap(rest.builder.urem((rest << places).value, modulus.value))
        return remaining > places, [rest, remaining - places]

    rest, _ = repeat([digits, at_least(a_exponent - b_exponent, 0)], step)
    return [(rest.to(F64) * 2.0**-52 * power_of_two(b_exponent)).to(a.element)]
