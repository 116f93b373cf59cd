"""The back end for TensorFlow's tensors and variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError, warn
from gradsmith.frameworks.tensorflow import autograd, portable, shapes
from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.frameworks.tensorflow.shapes import Shape
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.entry import Entry

_NOT_DENSE = {
    tf.SparseTensor: "tf.sparse.to_dense",
    tf.RaggedTensor: "to_tensor",
    tf.IndexedSlices: "tf.convert_to_tensor",
}


class _TensorFlow(Entry):
    name = "tensorflow"
    portable = autograd.PORTABLE

    def tensor(self, value: Any) -> Tensor | None:
        value = autograd.dense(value)
        # A variable is read once, so backward sees the value that forward saw.
        is_dense = tf.is_tensor(value) and not isinstance(value, tuple(_NOT_DENSE))
        return tf.convert_to_tensor(value) if is_dense else None

    def operand(self, program: Program, position: int, value: Any) -> Tensor | None:
        for kind, conversion in _NOT_DENSE.items():
            if isinstance(value, kind):
                what = f"a sparse or ragged tensor (`{kind.__name__}`)"
                raise operands.not_dense(program, position, what, f"`{conversion}`")
        tensor = self.tensor(value)
        if tensor is None or position < program.arity:
            return tensor
        if tensor.shape.rank:
            raise GradsmithError(
                f"{operands.describe(program, position)} must be a scalar, and has the shape "
                f"{tuple(tensor.shape)}.\nFor a value per element or channel, make "
                f"`{program.label(position)}` a positional input."
            )
        if tensor.dtype.is_floating and (
            getattr(value, "trainable", False) or record.should_record_backprop([tensor])
        ):
            raise operands.option_needs_gradient(program, position)
        return tf.ensure_shape(tensor, ())

    def dtype_of(self, tensor: Tensor) -> str:
        return str(tensor.dtype.name)

    def shape_of(self, value: Tensor) -> Shape:
        return shapes.shape_of(value)

    def broadcast(self, some: Sequence[Shape], /) -> Shape:
        return shapes.broadcast(some)

    def sizes(self, shape: Shape) -> tuple[Any, ...]:
        return (...,) if shape.static.rank is None else tuple(shape.static)

    def one_step(self, shape: Shape, axis: int) -> Shape:
        return shapes.one_step(shape, axis)

    def place(self, program: Program, values: Sequence[Any]) -> bool:
        """Whether XLA compiles forward. Its backward is traced outside it, and is compiled too."""
        return portable.compiles_with_xla()

    def usage(self, call: Call) -> Usage:
        return autograd.usage(call.tensor_inputs)

    def noise(self, call: Call) -> list[Tensor]:
        if autograd.is_called_by("inner_recompute_grad"):
            warn(
                f"`tf.recompute_grad` runs the random op `{call.program.name}` again on new noise, so "
                f"the gradient does not belong to the value.\nDraw the noise outside, and pass it in."
            )
        return [tf.random.uniform(shape.sizes(), dtype=call.dtypes.compute) for shape in call.noise_shapes]

    def upstream(self, call: Call, dy: Tensor) -> Tensor:
        tensor = portable.number(dy, call.dtypes.compute) if isinstance(dy, float) else dy
        try:
            return shapes.spread(tensor, call.shape)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError from error

    def path(self, call: Call) -> str:
        path = "portable, because TensorFlow runs its own operators. `jit_compile=True` fuses them"
        return path if call.shape.dynamic is None else f"{path}. The bytes above count an unknown size as 1"

    def is_traced(self, tensor: Tensor) -> bool:
        return bool(tf.is_symbolic_tensor(tensor))


ENTRY = _TensorFlow()

# Inside `tf.function`, AutoGraph would rewrite our compiler and the user's op. `do_not_convert` sets this
# mark on a wrapper, whose frame would take the blame for our warnings.
for _method in (Entry.apply, Entry.vjp, Entry.explain):
    vars(_method)["autograph_info__"] = None
