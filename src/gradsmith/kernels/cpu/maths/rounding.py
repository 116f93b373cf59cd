"""Exact rounding to whole numbers, with the sign of zero kept."""

from __future__ import annotations

from gradsmith.kernels.cpu.maths.floats import FRACTION_BITS, copy_sign
from gradsmith.kernels.cpu.vector import Vec


def _has_instruction(x: Vec) -> bool:
    """Without one, LLVM would call the C library."""
    return x.target.is_arm or x.target.has("sse4.1")


def round_to_even(x: Vec) -> Vec:
    if _has_instruction(x):
        return x.intrinsic("roundeven")
    size, all_whole = abs(x), 2.0 ** FRACTION_BITS[x.bits]
    return (size < all_whole).select(copy_sign((size + all_whole) - all_whole, x), x)


def floor(x: Vec) -> Vec:
    if _has_instruction(x):
        return x.intrinsic("floor")
    nearest = round_to_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def ceil(x: Vec) -> Vec:
    return x.intrinsic("ceil") if _has_instruction(x) else -floor(-x)


def trunc(x: Vec) -> Vec:
    return x.intrinsic("trunc") if _has_instruction(x) else copy_sign(floor(abs(x)), x)
