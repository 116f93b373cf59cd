"""Exponents, from and to a float's bits. TensorFlow has no `exp2`, and its arithmetic drops denormals."""

import math
from typing import Any

import tensorflow as tf

# The integer of the same width, the bits of the fraction, and the exponent's bias.
_LAYOUTS = {tf.float32: (tf.int32, 23, 127), tf.float64: (tf.int64, 52, 1023)}


def exponent_of(x: Any) -> Any:
    integer, fraction_bits, bias = _LAYOUTS[x.dtype]
    bits = tf.bitwise.bitwise_and(tf.bitcast(x, integer), integer.max)
    field = tf.bitwise.right_shift(bits, fraction_bits)
    # A denormal's bits count the smallest denormals in it, and that count is a normal float.
    counted = tf.bitwise.right_shift(tf.bitcast(tf.cast(bits, x.dtype), integer), fraction_bits)
    whole = tf.cast(tf.where(field == 0, counted - (bias + fraction_bits - 1), field) - bias, x.dtype)
    finite = tf.where(bits == 0, tf.constant(-math.inf, x.dtype), whole)
    return tf.where(tf.math.is_finite(x), finite, tf.abs(x))


def power_of_two(n: Any) -> Any:
    """2 ** n for a whole n. Each half of it is in range even where the result is denormal or infinite."""
    integer, fraction_bits, bias = _LAYOUTS[n.dtype]
    twice_biased = tf.minimum(tf.maximum(tf.cast(n, integer) + 2 * bias, 2), 4 * bias)
    half = tf.bitwise.right_shift(twice_biased, 1)
    first, second = (tf.bitcast(one * 2**fraction_bits, n.dtype) for one in (half, twice_biased - half))
    return first * second
