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
    """Nothing rewrites eager code, so nothing needs hiding."""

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
    """These fences cost no pass over memory."""

    def operand(self, value: Tensor) -> Tensor:
        tensor = super().operand(value)
        return tensor if tf.get_static_value(tensor) is None else self._hidden(tensor)

    def number(self, value: float) -> Tensor:
        return self._hidden(super().number(value))

    def fence(self, value: Tensor) -> Tensor:
        return tf.ensure_shape(value, value.shape)

    def _hidden(self, constant: Tensor) -> Tensor:
        # Grappler folds a constant through `fence`. This could be the only fence, but it does not vectorise.
        return tf.raw_ops.PlaceholderWithDefault(input=constant, shape=constant.shape)


class _Xla(_Eager):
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
    scope = {"tf": tf, "exponent_of": exponent_of, "power_of_two": power_of_two}
    return source.function(written, _FENCED, scope, ["number", "fence", "divisor"])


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
