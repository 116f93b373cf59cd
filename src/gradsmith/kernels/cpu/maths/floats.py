"""The layout of floats, and the small steps that every function is built from."""

from __future__ import annotations

from gradsmith.kernels.cpu.maths.constants import Polynomial
from gradsmith.kernels.cpu.vector import Vec, VecOrNumber

# Keyed by the float's width.
FRACTION_BITS = {32: 23, 64: 52}
BIAS = {32: 127, 64: 1023}


def has_fma(x: Vec) -> bool:
    return x.target.is_arm or x.target.has("fma")


def mul_add(a: Vec, b: VecOrNumber, c: VecOrNumber) -> Vec:
    """a * b + c, rounded once where the processor can do that, and twice elsewhere."""
    return a.intrinsic("fma", b, c) if has_fma(a) else a * b + c


def evaluate(polynomials: dict[int, Polynomial], x: Vec) -> Vec:
    *rest, last = polynomials[x.bits].coefficients
    total = x.constant(last)
    for coefficient in reversed(rest):
        total = mul_add(total, x, coefficient)
    return total


def at_most(x: Vec, limit: float) -> Vec:
    """NaN stays NaN, as in `at_least`. Each is one instruction on x86."""
    return (x > limit).select(limit, x)


def at_least(x: Vec, limit: float) -> Vec:
    return (x < limit).select(limit, x)


def copy_sign(size: Vec, sign: Vec) -> Vec:
    return size.intrinsic("copysign", sign)


def nearest_integer(x: Vec, factor: float, offset: int = 0) -> tuple[Vec, Vec]:
    """n = round(x * factor) as a float, and an integer whose low bits are those of n + offset.

    Floats near the shifter are one apart, so adding it rounds, and leaves the integer in the fraction.
    """
    shifter = 1.5 * 2.0 ** FRACTION_BITS[x.bits] + offset
    shifted = mul_add(x, factor, shifter)
    return shifted - shifter, shifted.as_integer()


def power_of_two(biased_exponent: Vec) -> Vec:
    """Only the low bits of the argument count."""
    return (biased_exponent << FRACTION_BITS[biased_exponent.bits]).as_float()


def exact_sum(large: Vec, small: Vec) -> tuple[Vec, Vec]:
    """The rounded sum and what it lost. `large` is zero or has the larger exponent."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The rounded product and what it lost."""
    product = a * b
    if has_fma(a):
        return product, mul_add(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Vec) -> tuple[Vec, Vec]:
    high = (x.as_integer() & (-1 << (FRACTION_BITS[x.bits] // 2 + 1))).as_float()
    return high, x - high
