"""What generated source calls besides MindSpore's own operators. Nothing here imports gradsmith.

No function that a graph parses may branch or loop: when MindSpore 2.10 meets one again in a `bprop`, it fails
with "The func graph is empty". So a `constexpr` function, which runs as Python, makes each choice.
"""

import functools
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from mindspore.ops.operations._inner_ops import DynamicBroadcastGradientArgs

# A shape. While a graph is compiled, a dynamic size is None.
Sizes = tuple[Any, ...]

_sum = ops.ReduceSum(keep_dims=True, skip_mode=True)
_max = ops.ReduceMax(keep_dims=True)
_axes_at_run_time = DynamicBroadcastGradientArgs()
zeros_like = ops.ZerosLike()
# `ops.fmod` subtracts a rounded product, so that 1000 % 0.1 is 0. This one is exact on the CPU, at any
# size. MindSpore's docs promise it only up to a million elements, and less accuracy on Ascend.
fmod = ops.TruncateMod()


def on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")


@functools.lru_cache(maxsize=1024)
def _constant(text: str, dtype: Any) -> Tensor:
    with np.errstate(over="ignore"):
        return Tensor(np.array(float(text), str(dtype).lower()))


@ms.constexpr  # type: ignore[untyped-decorator]
def number(text: str, dtype: Any) -> Tensor:
    """A constant. It is given as text, because graph mode rounds a Python float to float32."""
    return _constant(text, dtype)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """The quotient. MindSpore's division by zero ignores the zero's sign, and turns NaN into an infinity."""
    return ops.select(b == number("0", b.dtype), a * ops.reciprocal(b), a / b)


def exp(x: Tensor) -> Tensor:
    """In float32, `ops.exp` is off by 10 ULP and more."""
    return ops.cast(ops.exp(ops.cast(x, ms.float64)), x.dtype)


def log(x: Tensor) -> Tensor:
    """In float32, `ops.log` has no right digit next to 1, and takes every denormal for the same number."""
    return ops.cast(ops.log(ops.cast(x, ms.float64)), x.dtype)


def tanh(x: Tensor) -> Tensor:
    """In float32, `ops.tanh` has four right digits."""
    return ops.cast(ops.tanh(ops.cast(x, ms.float64)), x.dtype)


def expm1(x: Tensor) -> Tensor:
    """`ops.expm1` is exp(x) - 1, which cancels near 0."""
    wide = ops.cast(x, ms.float64)
    half, one = number("0.5", ms.float64), number("1", ms.float64)
    return ops.cast(ops.tanh(wide * half) * (ops.exp(wide) + one), x.dtype)


def log1p(x: Tensor) -> Tensor:
    """`ops.log1p` is log(1 + x). This makes up for what the sum has lost of `x`."""
    one = number("1", x.dtype)
    total = x + one
    is_plain = ops.logical_or(total == one, x == number("inf", x.dtype))
    return ops.select(is_plain, x, log(total) * (x / (total - one)))


# The six functions above mend the CPU operators of MindSpore 2.10. Other devices take these in their place.
UNMENDED = {
    "divide": ops.Div(),
    "exp": ops.exp,
    "tanh": ops.tanh,
    "expm1": ops.expm1,
    "log": ops.log,
    "log1p": ops.log1p,
}


def spread(x: Tensor, like: Tensor) -> Tensor:
    """`x` broadcast against `like`, in memory of its own.

    It reads `like`, or the compiler would make a constant of it, and fail to cast that to bfloat16.
    """
    return ops.select(ops.cast(like, x.dtype) < x, x, x)


def reduced(kind: str, x: Tensor, axes: Sizes, group: Any, frame: tuple[Sizes, ...]) -> Tensor:
    """The sum or the amax of each run of `x`, in a graph whose inputs have the shapes `frame`."""
    whole = _along(x.shape, axes, frame)
    return _reducer(axes, group, whole)(kind, ops.broadcast_to(x, whole), axes, group)


@ms.constexpr(check=False)  # type: ignore[untyped-decorator]
def _along(shape: Sizes, axes: Sizes, frame: tuple[Sizes, ...]) -> Sizes:
    if any(None in one for one in frame):
        raise ValueError(
            "A reduction needs sizes that are fixed.\nCompile the graph for each size, or use PyNative."
        )
    whole = np.broadcast_shapes(*frame)
    along = (whole[axis] if axis in axes else 1 for axis in range(min(axes, default=0), 0))
    return np.broadcast_shapes(shape, tuple(along))


@ms.constexpr(check=False)  # type: ignore[untyped-decorator]
def _reducer(axes: Sizes, group: Any, shape: Sizes) -> Callable[..., Tensor]:
    return _over_nothing if 0 in shape or not axes else _over_axes if group is None else _over_groups


@ms.constexpr  # type: ignore[untyped-decorator]
def _combiner(kind: str) -> Callable[[Tensor, Sizes], Tensor]:
    return _total if kind == "sum" else _largest


def _total(x: Tensor, axes: Sizes) -> Tensor:
    return ops.cast(_sum(ops.cast(x, _accumulator(x.dtype)), axes), x.dtype)


def _largest(x: Tensor, axes: Sizes) -> Tensor:
    """`ReduceMax` may drop a NaN."""
    has_nan = _max(ops.cast(x != x, x.dtype), axes) > number("0", x.dtype)
    return ops.select(has_nan, number("nan", x.dtype), _max(x, axes))


def _over_nothing(kind: str, x: Tensor, axes: Sizes, group: Any) -> Tensor:
    return x


def _over_axes(kind: str, x: Tensor, axes: Sizes, group: Any) -> Tensor:
    return _combiner(kind)(x, axes)


def _over_groups(kind: str, x: Tensor, axes: Sizes, group: int) -> Tensor:
    """Each group's reduction. The axis is always padded, to spare a branch, and is cut back afterwards."""
    neutral, padding, runs, flat, starts = _grouping(kind, x.shape, axes[0], group)
    padded = ops.concat((x, ops.broadcast_to(number(neutral, x.dtype), padding)), axes[0])
    repeated = ops.broadcast_to(_combiner(kind)(ops.reshape(padded, runs), axes), runs)
    return ops.slice(ops.reshape(repeated, flat), starts, x.shape)


@ms.constexpr  # type: ignore[untyped-decorator]
def _grouping(kind: str, shape: Sizes, axis: int, group: int) -> tuple[Any, ...]:
    group = min(group, shape[axis])
    count, before, after = shape[axis] // group + 1, shape[:axis], shape[axis:][1:]
    middles = (count * group - shape[axis],), (count, group), (count * group,)
    return (
        "0" if kind == "sum" else "-inf",
        *((*before, *middle, *after) for middle in middles),
        (0,) * len(shape),
    )


def rounded(x: Tensor, dtype: Any) -> Tensor:
    """`x` in `dtype`, rounded once."""
    return _rounding(x.dtype, dtype)(x, dtype)


@ms.constexpr  # type: ignore[untyped-decorator]
def _rounding(source: Any, target: Any) -> Callable[[Tensor, Any], Tensor]:
    if source == target:
        return _unchanged
    return _cast_past_float32 if source == ms.float64 and target != ms.float32 else _cast


def _unchanged(x: Tensor, target: Any) -> Tensor:
    return x


def _cast(x: Tensor, dtype: Any) -> Tensor:
    return ops.cast(x, dtype)


def _cast_past_float32(x: Tensor, dtype: Any) -> Tensor:
    """A cast through float32 can land on a tie, and take its far side. Mirroring that finds the near one."""
    first = ops.cast(ops.cast(x, dtype), x.dtype)
    second = ops.cast(ops.cast(x + (x - first), dtype), x.dtype)
    return ops.cast(ops.select(ops.abs(x - second) < ops.abs(x - first), second, first), dtype)


def sum_to(x: Tensor, shape: Sizes) -> Tensor:
    """`x` summed over the axes along which `shape` was broadcast."""
    return _summation(x.shape, shape)(x, shape)


@ms.constexpr(check=False)  # type: ignore[untyped-decorator]
def _summation(source: Sizes, target: Sizes) -> Callable[[Tensor, Sizes], Tensor]:
    if None in (*source, *target):
        return _dynamic_sum
    return _unchanged if source == target else _sum_of_nothing if 0 in source else _static_sum


def _sum_of_nothing(x: Tensor, shape: Sizes) -> Tensor:
    """On the CPU, `ReduceSum` would return whatever its memory held."""
    return ops.broadcast_to(number("0", x.dtype), shape)


def _static_sum(x: Tensor, shape: Sizes) -> Tensor:
    return _sum_over(x, _axes(x.shape, shape), shape)


def _dynamic_sum(x: Tensor, shape: Sizes) -> Tensor:
    return _sum_over(x, _axes_at_run_time(x.shape, shape)[1], shape)


def _sum_over(x: Tensor, axes: Any, shape: Sizes) -> Tensor:
    return ops.cast(ops.reshape(_sum(ops.cast(x, _accumulator(x.dtype)), axes), shape), x.dtype)


@ms.constexpr  # type: ignore[untyped-decorator]
def _axes(source: Sizes, target: Sizes) -> tuple[int, ...]:
    padded = (1,) * (len(source) - len(target)) + target
    return tuple(axis for axis, size in enumerate(padded) if size == 1)


@ms.constexpr  # type: ignore[untyped-decorator]
def _accumulator(dtype: Any) -> Any:
    """On the CPU, a sum along an outer axis adds one by one, which is 1% off at a million float32 terms."""
    return ms.float64 if on_cpu() else dtype
