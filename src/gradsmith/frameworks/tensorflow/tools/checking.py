"""The adapter through which `gs.check` runs TensorFlow callables."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, final

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from gradsmith import adapters
from gradsmith.adapters.checking import Function, Job, StandIns, Transform
from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo


@final
class Checker(adapters.Checker):
    """TensorFlow's `Checker`, on `tf.GradientTape`. It keeps a layer's variables, and does not probe them."""

    symptoms: ClassVar[Mapping[str, str]] = {"custom_gradient function expected to return": "grad-count"}
    is_mutable = False
    tensor_type = (tf.Tensor, tf.Variable)
    always_seeds = False

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tf.convert_to_tensor(tensor))

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        return tf.constant(np.array(array, tf.as_dtype(dtype).as_numpy_dtype))

    def requires_grad(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable) and bool(tensor.trainable)

    def is_module(self, value: object) -> bool:
        return isinstance(value, tf.Module) or hasattr(type(value), "variables")

    def substitute(self, layers: Sequence[Any], stand_ins: StandIns, undo: Undo) -> None:
        for variable in (variable for layer in layers for variable in layer.variables):
            undo.callback(variable.assign, variable.numpy())

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        return []

    def keep_generator(self, undo: Undo) -> None:
        # There is no public way to read the global seed, or the generator of op seeds that it starts.
        current = context.context()
        if (op_seeds := getattr(current, "_rng", None)) is not None:
            undo.callback(setattr, current, "_rng", copy.copy(op_seeds))
        undo.callback(tf.random.set_seed, current._seed)

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def run(self, job: Job) -> Sequence[Any]:
        sources = [job.tensors[position] for position in job.wanted]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = job.forward(job.tensors)
        if not job.has_backward:
            return []
        pairs = job.roots(results)
        gradients: Sequence[Any] = tape.gradient([y for y, _ in pairs], sources, [dy for _, dy in pairs])
        return gradients

    def transforms(self) -> Mapping[str, Transform]:
        return {
            "tf.function": lambda call, tensors, _: tf.function(call).get_concrete_function(list(tensors))
        }
