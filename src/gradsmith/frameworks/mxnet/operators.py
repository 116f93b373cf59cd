"""What generated source needs besides MXNet's operators. Nothing here depends on gradsmith or imports MXNet.

`F` is `mx.nd` or `mx.sym`. All values have one shape and one dtype, because `F.where` broadcasts nothing and
takes no numbers. Conditions are 0 or 1 in that dtype.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def spread(F: Any, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Ones in the shape that the tensors broadcast to, and the tensors in that shape."""
    ones = F.ones_like(tensors[0])
    for tensor in tensors[1:]:
        ones = F.broadcast_mul(ones, F.ones_like(tensor))
    ones = F.stop_gradient(ones)
    if len(tensors) == 1:
        return ones, list(tensors)
    # Adding -0 changes nothing. MXNet 1.9.1's product would leave the gradient unwritten for an empty result.
    zeros = ones * -0.0
    return ones, [F.broadcast_add(tensor, zeros) for tensor in tensors]


def constant(ones: Any, dtype: str, value: float) -> Any:
    """Exactly `value`. MXNet 1.9.1 misreads a decimal's last bits, so a float64 is built from integers."""
    if dtype == "float32":
        with np.errstate(all="ignore"):
            return ones * float(np.float32(value))
    if value == 0 or not math.isfinite(value):
        return ones * value
    numerator, denominator = value.as_integer_ratio()
    zeros = (numerator & -numerator).bit_length() - 1
    result, exponent = ones * (numerator >> zeros), zeros - denominator.bit_length() + 1
    while exponent:
        step = min(abs(exponent), 52)
        result, exponent = (
            (result * 2**step, exponent - step) if exponent > 0 else (result / 2**step, exponent + step)
        )
    return result


def rint(F: Any, a: Any) -> Any:
    """Ties go to even. MXNet's `round` takes them away from zero, and its `rint` down."""
    return F.where(F.abs(a - F.trunc(a)) == 0.5, F.round(a / 2) * 2, F.round(a))


def fmod(F: Any, a: Any, b: Any) -> Any:
    """C's remainder. MXNet's has the divisor's sign, and is 0 where the divisor is."""
    size = F.where(b == 0, b * math.nan, F.broadcast_mod(F.abs(a), F.abs(b)))
    return F.where(F.broadcast_logical_or(a < 0, 1 / a < 0), F.negative(size), size)


def erfc(F: Any, a: Any, dtype: str) -> Any:
    """MXNet has none, and `1 - erf` cancels in the tail, where Laplace's continued fraction takes over."""
    start, depth = (2, 24) if dtype == "float64" else (4, 5)
    wide = F.cast(a, "float64")
    x = F.clip(wide, start, 30)
    square = x * x
    fraction = square * 2 + (4 * depth + 1)
    for k in range(depth, 0, -1):
        fraction = square * 2 + (4 * k - 3) - (2 * k - 1) * (2 * k) / fraction
    tail = x * F.exp(F.negative(square)) * (2 / math.sqrt(math.pi)) / fraction
    return F.cast(F.where(wide > start, tail, 1 - F.erf(wide)), dtype)


def reduced(F: Any, kind: str, a: Any, axes: tuple[int, ...], group: int | None, dtype: str) -> Any:
    """The sum or the amax of each run, repeated over it. For NDArrays only."""

    def over(a: Any, axes: tuple[int, ...]) -> Any:
        if kind == "sum":
            return F.broadcast_like(F.cast(F.sum(F.cast(a, "float64"), axes, keepdims=True), dtype), a)
        largest = F.max(a, axes, keepdims=True)
        has_nan = F.max(F.broadcast_not_equal(a, a), axes, keepdims=True)
        return F.broadcast_like(F.where(has_nan, largest * math.nan, largest), a)

    if not a.size:
        return a
    if group is None:
        return over(a, axes)
    last = F.moveaxis(a, axes[0], -1)
    rows, whole = last.reshape(-1, last.shape[-1]), last.shape[-1] // group * group
    pieces = [
        piece
        for piece in ((0, whole, group), (whole, rows.shape[1], rows.shape[1] - whole))
        if piece[0] < piece[1]
    ]
    parts = [
        over(F.slice_axis(rows, 1, start, stop).reshape(-1, run), (1,)).reshape(-1, stop - start)
        for start, stop, run in pieces
    ]
    return F.moveaxis(F.concat(*parts, dim=1).reshape(last.shape), -1, axes[0])


def nearest_half(F: Any, a: Any) -> Any:
    """A float64 rounded to float16's precision. MXNet casts through float32, which can land on a tie."""

    def through(value: Any, dtype: str) -> Any:
        return F.cast(F.cast(value, dtype), "float64")

    one = through(a, "float16")
    other = through(through(a, "float32") * 2 - one, "float16")
    return F.where(F.broadcast_lesser(F.abs(a - other), F.abs(a - one)), other, one)


def with_slope(F: Any, value: Any, x: Any, slope: Any) -> Any:
    """`value`, bit for bit, with `dy * slope` added to the gradient of `x`.

    `sign_ste` is finite whatever it is given, and passes the gradient as it is. `where` keeps an infinite
    `dy` from a slope of 0. MXNet refuses to differentiate it twice, which would be wrong here.
    """
    slope = F.stop_gradient(slope)
    carrier = F.contrib.sign_ste(F.where(slope, x, slope) * slope)
    return value - (F.stop_gradient(carrier) - carrier)
