"""What generated source calls besides MindSpore's own operators. All of it runs in graph mode too.

Nothing here imports gradsmith, so that a standalone module can hold a copy. The CPU operators of MindSpore 2.10
are mended in float64, which other devices are spared.
"""

import functools
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

# A shape. While a graph is compiled, a dynamic size is None.
Sizes = tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def _constant(text: str, dtype: Any) -> Tensor:
    with np.errstate(over="ignore"):
        return Tensor(np.array(float(text), ms.dtype_to_nptype(dtype)))


@ms.constexpr
def number(text: str, dtype: Any) -> Tensor:
    """From text, because graph mode rounds a Python float to float32."""
    return _constant(text, dtype)


@ms.constexpr
def on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")


def widened(x: Tensor) -> Tensor:
    return ops.cast(x, ms.float64) if on_cpu() else x


def divide(a: Tensor, b: Tensor) -> Tensor:
    """On the CPU, a division by zero ignores the sign of the zero, and turns NaN into an infinity."""
    if not on_cpu():
        return a / b
    return ops.select(b == number("0", b.dtype), a * ops.reciprocal(b), a / b)


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """`ops.fmod` subtracts a rounded product, so that 1000 % 0.1 is 0. This operator is exact."""
    return ops.TruncateMod()(a, b)


def exp(x: Tensor) -> Tensor:
    """On the CPU, float32 `exp` is off by up to 15 ULP."""
    return ops.cast(ops.exp(widened(x)), x.dtype)


def tanh(x: Tensor) -> Tensor:
    """On the CPU, float32 `tanh` has four right digits."""
    return ops.cast(ops.tanh(widened(x)), x.dtype)


def expm1(x: Tensor) -> Tensor:
    """On the CPU, `ops.expm1` is exp(x) - 1, which cancels near 0."""
    if not on_cpu():
        return ops.expm1(x)
    wide = widened(x)
    half, one = number("0.5", wide.dtype), number("1", wide.dtype)
    return ops.cast(ops.tanh(wide * half) * (ops.exp(wide) + one), x.dtype)


def log1p(x: Tensor) -> Tensor:
    """On the CPU, `ops.log1p` is log(1 + x). This scales it by what the sum has kept of `x`."""
    if not on_cpu():
        return ops.log1p(x)
    one = number("1", x.dtype)
    total = x + one
    is_plain = ops.logical_or(total == one, x == number("inf", x.dtype))
    return ops.select(is_plain, x, ops.log(total) * (x / (total - one)))


def rounded(x: Tensor, dtype: Any) -> Tensor:
    """`x` in `dtype`, rounded once."""
    if x.dtype != ms.float64 or dtype == ms.float64 or dtype == ms.float32:
        return ops.cast(x, dtype)
    # The cast goes through float32, which can land on a tie and take its far side. Mirroring that result in
    # `x` finds the near side.
    first = ops.cast(ops.cast(x, dtype), x.dtype)
    second = ops.cast(ops.cast(x + (x - first), dtype), x.dtype)
    return ops.cast(ops.select(ops.abs(x - second) < ops.abs(x - first), second, first), dtype)


def spread(x: Tensor, like: Tensor) -> Tensor:
    """`x` broadcast against `like`, in memory of its own."""
    return x * ops.ones_like(ops.cast(like, x.dtype))


@ms.constexpr(check=False)
def _sum_axes(shape: Sizes, targets: tuple[Sizes, ...]) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """How many leading axes go, the axes to sum, and those that dynamic sizes leave open until run time."""
    lead = len(shape) - max(map(len, targets), default=0)
    sizes = {
        axis: {target[axis] for target in targets if len(target) >= -axis}
        for axis in range(-len(shape), 0)
        if shape[axis] != 1 or axis < lead - len(shape)
    }
    summed = tuple(axis for axis, own in sizes.items() if own <= {1})
    return lead, summed, tuple(axis for axis, own in sizes.items() if None in own and own <= {1, None})


@ms.constexpr(check=False)
def _is_empty(shape: Sizes) -> bool:
    return 0 in shape


def sum_to(x: Tensor, *targets: Sizes) -> Tensor:
    """`x` summed to the shapes `targets`, broadcast together."""
    lead, summed, undecided = _sum_axes(x.shape, targets)
    if not summed and not undecided:
        return x
    # On the CPU, a float32 sum along an outer axis adds one by one, and is 1% off at a million terms.
    total = widened(x)
    if summed:
        total = ops.ReduceSum(True)(total, summed)
    if _is_empty(x.shape):
        # There, too, a sum of nothing is whatever was in its memory.
        total = ops.zeros(total.shape, total.dtype)
    for axis in undecided:
        size = 1
        for target in targets:
            size = size * target[axis] if len(target) >= -axis else size
        if size == 1:
            total = ops.ReduceSum(True)(total, axis)
    return ops.cast(ops.reshape(total, total.shape[lead:]), x.dtype)
