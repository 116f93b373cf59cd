"""The helpers of a module emitted for TensorFlow. gradsmith copies them as text, and never imports this."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record

from gradsmith.frameworks.tensorflow.autograd import dense
from gradsmith.frameworks.tensorflow.portable import (
    Tensor,
    _Eager,
    _Grappler,
    _Xla,
    compiles_with_xla,
    reduced,  # noqa: F401  (for the formulas)
    rounded,
)
from gradsmith.frameworks.tensorflow.shapes import SCALAR, Shape, broadcast, shape_of, spread, summed


class Operands:
    """A call's inputs and options as tensors and floats, and the dtypes of its arithmetic and its result."""

    def __init__(self, inputs: list[Any], options: dict[str, Any]):
        self.values = [_tensor_or_float(value) for value in inputs]
        tensors = {i: value for i, value in enumerate(self.values) if not isinstance(value, float)}
        self.moving = [position for position, tensor in tensors.items() if tensor.dtype.is_floating]
        floats = [tensors[position].dtype.name for position in self.moving]
        self.compute = "float64" if "float64" in floats else "float32"
        self.result = floats[0] if floats else "float32"
        for name, given in options.items():
            value = _tensor_or_float(given)
            if not isinstance(value, float) and (
                value.shape.rank
                or getattr(given, "trainable", False)
                or record.should_record_backprop([value])
            ):
                raise ValueError(f"Option `{name}` must be a scalar that needs no gradient.")
            self.values.append(value)


def _tensor_or_float(value: Any) -> Tensor:
    if isinstance(value, numbers.Real):
        return float(value)
    # A variable is read once, so backward sees the value that forward saw.
    tensor = tf.convert_to_tensor(value) if hasattr(value, "dtype") else None
    if tensor is None or tensor.dtype.is_complex:
        raise TypeError(f"Expected a real tensor or a number, and got {value!r}.")
    return tensor


def draw(operands: Operands, likes: Sequence[Sequence[int]]) -> None:
    """Adds uniform noise for each of `likes`, in the shape of the operands at those positions."""
    for like in likes:
        shape = broadcast([shape_of(operands.values[position]) for position in like])
        operands.values.append(tf.random.uniform(shape.sizes(), dtype=operands.compute))


def run(
    operands: Operands, forward: Callable[..., Tensor], backward: Callable[..., Any], saved: Sequence[int]
) -> Tensor:
    """`forward` of the operands, with `backward` as its gradient, which reads the operands at `saved`."""
    values, moving, compute = operands.values, operands.moving, operands.compute
    shapes = [shape_of(value) for value in values]
    kept, dtypes = [values[position] for position in saved], [values[position].dtype for position in moving]
    # In a graph, a `ForwardAccumulator` would ignore the rule, and give zeros.
    if any(forwardprop_util.pack_tangents([values[position] for position in moving])[0]):
        raise NotImplementedError("This op has first-order gradients only, in reverse mode.")
    # As forward finds it: the backward of a compiled function is traced outside it, and compiled too.
    in_graph = _Xla if compiles_with_xla() else _Grappler

    def evaluate(formula: Any, given: Sequence[Tensor], *first: Any) -> Any:
        """Runs a formula with `fence` and `divisor`, which keep a graph compiler from regrouping it."""
        mode = (_Eager if tf.executing_eagerly() else in_graph)(compute)
        # Or a tape would record, and keep, every intermediate.
        stopped = [tf.stop_gradient(x) if tf.is_tensor(x) else x for x in given]
        converted = [None if x is None else mode.operand(x) for x in stopped]
        return formula(mode.number, mode.fence, mode.divisor, *first, *converted)

    def gradients(*dys: Tensor) -> list[Tensor]:
        given = [*map(dense, dys), *kept]
        found = evaluate(backward, given, shapes)
        pairs = zip((found[position] for position in moving), dtypes, strict=True)
        return [None if dx is None else _first_order(rounded(dx, dtype), given) for dx, dtype in pairs]

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def function(*tensors: Tensor) -> Any:
        shape = broadcast(shapes)
        return [spread(rounded(y, operands.result), shape) for y in evaluate(forward, values)], gradients

    results = function(*(values[position] for position in moving))
    if not tf.executing_eagerly():
        results[0].op.pfor_converter = _vectorised
    return results


def _vectorised(node: Any) -> list[Any]:
    """A custom gradient's node under `tf.vectorized_map`, which would drop the gradient and give zeros."""

    def refuse(*dys: Tensor) -> NoReturn:
        raise NotImplementedError(
            "No gradient passes through `tf.vectorized_map` of this op. Use `tf.map_fn`."
        )

    copies = tf.custom_gradient(lambda *tensors: (tensors, refuse))(*(one.t for one in node.inputs))
    return [one._replace(t=copy) for one, copy in zip(node.inputs, copies, strict=True)]


def _first_order(gradient: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`gradient`, which raises if it is differentiated by any of `sources`."""

    def refuse(dy: Tensor) -> NoReturn:
        raise NotImplementedError("This op has first-order gradients only.")

    tensors = [source for source in sources if tf.is_tensor(source)]
    return tf.custom_gradient(lambda *tensors: (tf.identity(gradient), refuse))(*tensors)


def or_zeros(*dys: Tensor) -> list[Tensor]:
    """The gradients, with zeros for each result that is not used."""
    used = next(dy for dy in dys if dy is not None)
    return [tf.zeros_like(used) if dy is None else dy for dy in dys]


def sum_to(term: Tensor, like: Tensor, *shapes: Shape) -> Tensor:
    """`term`, in the shape of `like`, summed to the shape that `shapes` broadcast to."""
    return summed(spread(term, shape_of(like)), broadcast(shapes))


def rounded_for_one_input(value: Tensor, dtype: Any) -> Tensor:
    return tf.cast(value, dtype)


def broadcast_for_one_input(shapes: Sequence[Shape]) -> Shape:
    return next((shape for shape in shapes if shape.static.rank != 0), SCALAR)


def sum_to_for_one_input(term: Tensor, like: Tensor, *shapes: Shape) -> Tensor:
    return spread(term, shape_of(like))


def own(layer: Any, name: str, values: Any, is_learned: bool) -> Any:
    """A new weight of the layer, which starts with these values."""
    start = tf.keras.initializers.Constant(values)
    return layer.add_weight(values.shape, start, values.dtype.name, trainable=is_learned, name=name)
