"""sin, cos and atan. The first two write their argument as n pi/2 + r, with |r| about pi/4 at most."""

from __future__ import annotations

import math
from collections.abc import Sequence

from llvmlite import ir

from gradsmith.kernels.cpu.maths.constants import (
    ATAN,
    COS,
    HALF_PI_PIECES,
    SIN,
    TWO_OVER_PI,
    TWO_OVER_PI_BITS,
)
from gradsmith.kernels.cpu.maths.floats import (
    at_least,
    at_most,
    copy_sign,
    evaluate,
    has_fma,
    mul_add,
    nearest_integer,
)
from gradsmith.kernels.cpu.maths.slow_path import integer_parts, only_lane, replace_where
from gradsmith.kernels.cpu.vector import F64, I64, Vec

# Up to here, subtracting n pi/2 in a few pieces is accurate.
_LARGE = {32: 2.0**17, 64: 2.0**20}

# 60 bits of argument, 2 of quadrant, 62 that can cancel in a float64, and over 53 that remain.
_WINDOW = ir.IntType(192)
_TABLE_BYTES = 160


def sin(x: Vec) -> Vec:
    return _in_quadrant(*_reduced_waves(x))


def cos(x: Vec) -> Vec:
    sine, cosine, quadrant = _reduced_waves(x)
    return _in_quadrant(sine, cosine, quadrant + 1)


def atan(x: Vec) -> Vec:
    size = abs(x)
    t = at_most(size, 1) / at_least(size, 1)
    square = t * t
    angle = mul_add(evaluate(ATAN, square) * square, t, t)
    return copy_sign((size > 1).select(math.pi / 2 - angle, angle), x)


def _in_quadrant(sine: Vec, cosine: Vec, quadrant: Vec) -> Vec:
    top = sine.bits - 1
    value = ((quadrant << top) < 0).select(cosine, sine)
    return (value.as_integer() ^ (quadrant.lshr(1) << top)).as_float()


def _reduced_waves(x: Vec) -> tuple[Vec, Vec, Vec]:
    """sin(r), cos(r), and an integer whose low bits are those of n."""
    # The gradient of sin needs cos of the same value. LLVM cannot share the work across the slow path's
    # branch, so the block that holds the result remembers it.
    known: tuple[ir.Value, tuple[Vec, Vec, Vec]] | None = getattr(x.builder.block, "reduced_waves", None)
    if known is not None and known[0] is x.value:
        return known[1]
    r, quadrant = replace_where(abs(x) > _LARGE[x.bits], _reduce(x), _reduce_large, x)
    square = r * r
    waves = r * mul_add(evaluate(SIN, square), square, 1), mul_add(evaluate(COS, square), square, 1), quadrant
    x.builder.block.reduced_waves = x.value, waves
    return waves


def _reduce(x: Vec) -> tuple[Vec, Vec]:
    n, quadrant = nearest_integer(x, 2 / math.pi)
    # The float64 pieces are short enough for exact products; the float32 ones rely on a fused subtraction.
    r, n = (x, n) if has_fma(x) else (x.to(F64), n.to(F64))
    for piece in HALF_PI_PIECES[r.bits]:
        r = mul_add(n, -piece, r)
    return r.to(x.element), quadrant


def _reduce_large(x: Vec) -> Sequence[Vec]:
    """Payne and Hanek's method: multiply by just those bits of 2/pi that matter modulo 4."""
    digits, exponent = integer_parts(x.to(F64))
    exponent = at_least(exponent, 1023) - 1075  # Keeps the lanes that are not large inside the table.
    skipped_bits = (TWO_OVER_PI_BITS - (_WINDOW.width - 2)) - exponent
    skipped_bytes = (skipped_bits + 7) >> 3
    digits = digits << ((skipped_bytes << 3) - skipped_bits)
    turns = digits.zero_extend(_WINDOW) * _window_of_table(skipped_bytes)

    # Read as a signed number, the fraction is the distance to the nearest quadrant.
    high, middle, low = (turns.lshr(_WINDOW.width - 2 - 43 * i).to(I64) for i in (1, 2, 3))
    quadrant = (high + (1 << 42)) >> 43
    fraction = (high - (quadrant << 43)).to(F64)
    for chunk, scale in ((middle, 2.0**-43), (low, 2.0**-86)):
        fraction = fraction + (chunk & ((1 << 43) - 1)).to(F64) * scale
    r = (fraction * (math.pi / 2 * 2.0**-43)).to(x.element) + (x - x)  # Infinity gives NaN.
    return (x < 0).select(-r, r), (x < 0).select(-quadrant, quadrant).to(ir.IntType(x.bits))


def _window_of_table(offset: Vec) -> Vec:
    builder = offset.builder
    table = builder.module.globals.get("two_over_pi")
    if table is None:
        kind = ir.ArrayType(ir.IntType(8), _TABLE_BYTES)
        table = ir.GlobalVariable(builder.module, kind, "two_over_pi")
        table.initializer = kind(bytearray(TWO_OVER_PI.to_bytes(_TABLE_BYTES, "little")))
        table.linkage, table.global_constant = "private", True
    start = builder.bitcast(builder.gep(table, [I64(0), only_lane(offset)]), _WINDOW.as_pointer())
    return offset.wrap(builder.bitcast(builder.load(start, align=1), ir.VectorType(_WINDOW, 1)))
