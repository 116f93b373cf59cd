"""Checks a call's operands, and draws its noise."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import record

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.tensorflow import portable, shapes
from gradsmith.frameworks.tensorflow.general import Task
from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.frameworks.tensorflow.shapes import Shape
from gradsmith.runtime import operands

_NOT_DENSE = {
    tf.SparseTensor: "tf.sparse.to_dense",
    tf.RaggedTensor: "to_tensor",
    tf.IndexedSlices: "tf.convert_to_tensor",
}


class Call(NamedTuple):
    program: Program
    values: list[Tensor]  # tensors and floats
    dtypes: operands.Dtypes
    shapes: list[Shape]  # of the values, then of the noise
    shape: Shape

    @property
    def task(self) -> Task:
        graph = self.program.graph
        fixed = frozenset(graph.inputs[self.program.arity :])
        return Task(graph, self.dtypes.compute, self.dtypes.result, portable.compiles_with_xla(), fixed)

    def wanted(self) -> list[int]:
        return [i for i in range(self.program.arity) if not isinstance(self.values[i], float)]

    def with_noise(self) -> list[Tensor]:
        draws = self.shapes[len(self.values) :]
        return [
            *self.values,
            *(tf.random.uniform(shape.sizes(), dtype=self.dtypes.compute) for shape in draws),
        ]


def checked(program: Program, given: Sequence[Any]) -> Call:
    values = [_operand(program, position, value) for position, value in enumerate(given)]
    dtypes = operands.dtypes(program, [None if isinstance(v, float) else v.dtype.name for v in values])
    own = [shapes.shape_of(value) for value in values]
    try:
        shape = shapes.broadcast(own)
    except ValueError:
        raise operands.not_broadcastable(program, [listed(one.static) for one in own]) from None
    return Call(program, values, dtypes, program.with_noise(own, shapes.broadcast), shape)


def listed(shape: Any) -> tuple[Any, ...]:
    """A static shape for a message."""
    return (...,) if shape.rank is None else tuple(shape)


def is_dense(value: Any) -> bool:
    return bool(tf.is_tensor(value)) and not isinstance(value, tuple(_NOT_DENSE))


def _operand(program: Program, position: int, value: Any) -> Tensor:
    for kind, conversion in _NOT_DENSE.items():
        if isinstance(value, kind):
            raise GradsmithError(
                f"{operands.describe(program, position)} is a sparse or ragged tensor (`{kind.__name__}`), "
                f"and ops need dense ones.\nConvert it with `{conversion}`."
            )
    if not tf.is_tensor(value):
        return operands.number(program, position, value, "tensorflow")
    # A variable is read once, so backward sees the value that forward saw.
    tensor = tf.convert_to_tensor(value)
    return tensor if position < program.arity else _option(program, position, tensor, value)


def _option(program: Program, position: int, tensor: Tensor, given: Any) -> Tensor:
    if tensor.shape.rank:
        raise GradsmithError(
            f"{operands.describe(program, position)} must be a scalar, and has the shape "
            f"{listed(tensor.shape)}.\nFor a value per element or channel, make "
            f"`{program.label(position)}` a positional input."
        )
    if tensor.dtype.is_floating and (
        getattr(given, "trainable", False) or record.should_record_backprop([tensor])
    ):
        raise operands.option_needs_gradient(program, position)
    return tf.ensure_shape(tensor, ())
