"""Broadcasting, and its reverse, where a graph may know a size or even a rank only when it runs."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import tensorflow as tf

from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.runtime import operands


class Shape(NamedTuple):
    """A tensor's shape: what is known while a graph is traced, and a tensor that holds the rest."""

    static: Any  # a `tf.TensorShape`
    dynamic: Tensor | None = None  # only where `static` is incomplete

    def sizes(self) -> Tensor:
        return tf.constant(self.static.as_list(), tf.int32) if self.dynamic is None else self.dynamic


SCALAR = Shape(tf.TensorShape(()))


def shape_of(value: Tensor) -> Shape:
    if isinstance(value, float):
        return SCALAR
    return Shape(value.shape, None if value.shape.is_fully_defined() else tf.shape(value))


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """The shape that they broadcast to. Raises a ValueError if their known sizes have none."""
    return reduce(_broadcast_pair, shapes, SCALAR)


def one_step(shape: Shape, axis: int) -> Shape:
    """`shape` with size 1 on the negative `axis`."""
    static = tf.TensorShape(operands.one_step(shape.static.as_list(), axis))
    if static.is_fully_defined():
        return Shape(static)
    return Shape(static, tf.where(tf.range(-static.rank, 0) == axis, 1, shape.dynamic))


def lined_up(batches: Sequence[Tensor]) -> list[Tensor]:
    """The tensors with equal ranks. First axes stay in front, and the others line up from the right."""
    ranks = [one.shape.rank for one in batches]
    if None not in ranks:
        return [one[(slice(None), *[None] * (max(ranks) - one.shape.rank))] for one in batches]
    rank, sizes = tf.reduce_max([*map(tf.rank, batches)]), map(tf.shape, batches)
    return [
        tf.reshape(one, tf.concat([own[:1], tf.ones([rank - tf.size(own)], tf.int32), own[1:]], 0))
        for one, own in zip(batches, sizes, strict=True)
    ]


def spread(value: Tensor, shape: Shape) -> Tensor:
    if _is_surely(value, shape):
        return value
    return _knowing(tf.broadcast_to(value, shape.sizes()), shape)


def summed(value: Tensor, shape: Shape) -> Tensor:
    if _is_surely(value, shape):
        return value
    sizes = shape.sizes()
    _, axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(value), s1=sizes)
    return _knowing(tf.reshape(tf.reduce_sum(value, axes), sizes), shape)


def _broadcast_pair(a: Shape, b: Shape) -> Shape:
    if a.static.rank == 0 or b.static.rank == 0:
        return b if a.static.rank == 0 else a
    static = tf.broadcast_static_shape(a.static, b.static)
    return Shape(
        static, None if static.is_fully_defined() else tf.broadcast_dynamic_shape(a.sizes(), b.sizes())
    )


def _is_surely(value: Tensor, shape: Shape) -> bool:
    return shape.dynamic is None and bool(value.shape == shape.static)


def _knowing(value: Tensor, shape: Shape) -> Tensor:
    value.set_shape(shape.static)
    return value
