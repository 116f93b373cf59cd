"""A graph's values, as generated source in TensorFlow's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.frameworks.tensorflow.dialect import DIALECT
from gradsmith.frameworks.tensorflow.floats import exponent_of, power_of_two
from gradsmith.runtime.fences import fenced, mended_for_xla

Tensor = Any

_FENCED = fenced(DIALECT)
_MANTISSA_BITS = {tf.float16: 10, tf.bfloat16: 7}


def number(value: float, dtype: str) -> Tensor:
    with np.errstate(over="ignore"):
        return tf.constant(np.asarray(value).astype(dtype))


def compiles_with_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


class _Eager:
    """The functions that generated source calls in eager mode. Nothing rewrites it, so they hide nothing."""

    def __init__(self, compute: str):
        self.compute = compute

    def operand(self, value: Tensor) -> Tensor:
        return self.number(value) if isinstance(value, float) else tf.cast(value, self.compute)

    def number(self, value: float) -> Tensor:
        return number(value, self.compute)

    def fence(self, value: Tensor) -> Tensor:
        return value

    def divisor(self, divisor: Tensor, dividend: Tensor) -> Tensor:
        return self.fence(divisor)


class _Grappler(_Eager):
    """Those functions for a graph that Grappler optimises. Its fences cost no pass over memory."""

    def operand(self, value: Tensor) -> Tensor:
        tensor = super().operand(value)
        return tensor if tf.get_static_value(tensor) is None else self._hidden(tensor)

    def number(self, value: float) -> Tensor:
        return self._hidden(super().number(value))

    def fence(self, value: Tensor) -> Tensor:
        # In TensorFlow 2.22, ensuring an unknown rank fails once a caller's graph knows the rank.
        return self._hidden(value) if value.shape.rank is None else tf.ensure_shape(value, value.shape)

    def _hidden(self, value: Tensor) -> Tensor:
        # Grappler folds a constant through `fence`. This could be the only fence, but it does not vectorise.
        return tf.raw_ops.PlaceholderWithDefault(input=value, shape=value.shape)


class _Xla(_Eager):
    """Those functions for a graph that XLA compiles."""

    def __init__(self, compute: str):
        super().__init__(compute)
        # Adding this changes nothing, and LLVM drops it once XLA has done its rewriting.
        self._nothing = self.number(-0.0)

    def operand(self, value: Tensor) -> Tensor:
        tensor = super().operand(value)
        bits = None if isinstance(value, float) else _MANTISSA_BITS.get(value.dtype)
        # XLA may hand over a half that it never rounded, in one of forward and backward and not in the other.
        return tensor if bits is None else xla.reduce_precision(tensor, np.finfo(self.compute).nexp, bits)

    def number(self, value: float) -> Tensor:
        return xla.optimization_barrier(super().number(value))[0]

    def fence(self, value: Tensor) -> Tensor:
        return value + self._nothing

    def divisor(self, divisor: Tensor, dividend: Tensor) -> Tensor:
        return tf.where(dividend == dividend, divisor, dividend)


def evaluate(graph: Graph, values: Sequence[Tensor], compute: str, for_xla: bool) -> tuple[Tensor, ...]:
    """The outputs in the dtype `compute`, not broadcast. A value is a tensor or a float."""
    mode = (_Eager if tf.executing_eagerly() else _Xla if for_xla else _Grappler)(compute)
    return _function(graph, for_xla)(mode.number, mode.fence, mode.divisor, *map(mode.operand, values))


@per_graph
def _function(graph: Graph, for_xla: bool) -> Callable[..., tuple[Tensor, ...]]:
    written = mended_for_xla(graph, _FENCED) if for_xla else graph
    scope = {"tf": tf, "reduced": reduced, "exponent_of": exponent_of, "power_of_two": power_of_two}
    return source.function(written, _FENCED, scope, ["number", "fence", "divisor"])


def reduced(
    kind: str, value: Tensor, axes: tuple[int, ...], group: int | None, frame: Sequence[Tensor]
) -> Tensor:
    """The sum or the amax of each run of `value`, in a graph whose inputs are `frame`."""
    if not axes:
        return value
    rank = max(one.shape.rank for one in frame)
    along: list[Any] = [1] * rank
    for axis in axes:
        long = [one for one in frame if one.shape.rank >= -axis and one.shape[axis] != 1]
        sizes = [_size(one, axis) for one in long]
        along[axis] = next((size for size in sizes if type(size) is int), None)
        if along[axis] is None:
            along[axis] = tf.where(tf.reduce_min(sizes) == 0, 0, tf.reduce_max(sizes))
        if value.shape.rank >= -axis and value.shape[axis] is None and len(long) > 1:
            _check_is_long(_size(value, axis), along[axis])
    if value.shape.rank < rank or any(value.shape[axis] == 1 for axis in axes):
        value -= tf.zeros(along, value.dtype)

    def over(value: Tensor, axes: Any) -> Tensor:
        if kind == "sum":
            return tf.cast(tf.reduce_sum(tf.cast(value, tf.float64), axes, True), value.dtype)
        has_nan = tf.reduce_any(tf.math.is_nan(value), axes, True)
        return tf.where(has_nan, tf.constant(np.nan, value.dtype), tf.reduce_max(value, axes, True))

    if group is None:
        return over(value, axes)
    axis, length = axes[0] % rank, along[axes[0]]
    group = min(group, max(length, 1)) if type(length) is int else group
    padding = [(0, -length % group if other == axis else 0) for other in range(rank)]
    padded = tf.pad(value, padding, constant_values=0 if kind == "sum" else -np.inf)
    sizes = [_size(padded, other) for other in range(rank)]
    runs = tf.reshape(padded, [*sizes[:axis], sizes[axis] // group, group, *sizes[axis + 1 :]])
    return tf.gather(tf.squeeze(over(runs, axis + 1), axis + 1), tf.range(length) // group, axis=axis)


def _check_is_long(size: Tensor, length: Any) -> None:
    """Fails at run time if a reduced axis of unknown `size` turns out to be broadcast to `length`.

    Its gradient would count `length` times. XLA skips assertions, but not a reshape that it cannot do.
    """
    message = "A reduction took an axis of unknown size for a long one. Declare its size as 1."
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.equal(size, length), data=[message])]):
        same = tf.reshape(tf.range(size), [length], "declare_the_size_of_a_reduced_axis_that_is_1")
    # As an assertion's data, it stays in a graph that does not use the reduction's value.
    tf.raw_ops.Assert(condition=True, data=[same])


def _size(tensor: Tensor, axis: int) -> Any:
    return tf.shape(tensor)[axis] if tensor.shape[axis] is None else tensor.shape[axis]


def rounded(value: Tensor, dtype: Any) -> Tensor:
    """`value` in `dtype`, rounded once."""
    if value.dtype == tf.float64 and tf.as_dtype(dtype) in _MANTISSA_BITS:
        # TensorFlow goes through float32, which can land on a tie between two halves. A value cut to 13 bits,
        # with the last one set if any were lost, stays on its side of the tie.
        exact = tf.stop_gradient(value)
        bits = tf.bitcast(exact, tf.int64)
        lost = tf.bitwise.bitwise_and(bits, 2**40 - 1)
        odd = tf.bitcast(tf.bitwise.bitwise_or(bits - lost, tf.sign(lost) * 2**40), tf.float64)
        value -= tf.where(tf.math.is_finite(exact), exact - odd, 0)
    return tf.cast(value, dtype)
