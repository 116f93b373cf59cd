"""`gs.check` on TensorFlow callables."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from gradsmith.adapters import checking
from gradsmith.adapters.checking import Array, Forward, Seen, Transform, Upstream


class Adapter(checking.Adapter):
    symptoms: ClassVar[Mapping[str, str]] = {"custom_gradient function expected to return": "grad-count"}
    is_mutable = False
    always_seeds = False

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable)

    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def array(self, tensor: Any) -> Array:
        return np.array(tf.convert_to_tensor(tensor))

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        return tf.constant(np.array(array, tf.as_dtype(dtype).as_numpy_dtype))

    def requires_grad(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable) and bool(tensor.trainable)

    def layers(self, value: object) -> list[Any]:
        return [value] if isinstance(value, tf.Module) or hasattr(type(value), "variables") else []

    @contextmanager
    def holding(self, layers: Sequence[Any], stand_ins: Mapping[int, Any]) -> Iterator[None]:
        kept = [(variable, variable.numpy()) for layer in layers for variable in layer.variables]
        try:
            yield
        finally:
            for variable, value in kept:
                variable.assign(value)

    @contextmanager
    def session(self) -> Iterator[None]:
        # There is no public way to read the global seed, or the generator of op seeds that it starts.
        current = context.context()
        seed, op_seeds = current._seed, copy.copy(getattr(current, "_rng", None))
        try:
            yield
        finally:
            tf.random.set_seed(seed)
            if op_seeds is not None:
                current._rng = op_seeds

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Any]:
        sources = [tensors[position] for position in wanted]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = forward(tensors)
        if upstream is None:
            return []
        pairs = [pair for pair in zip(results, upstream(results), strict=True) if pair[1] is not None]
        gradients: Sequence[Any] = tape.gradient([y for y, _ in pairs], sources, [dy for _, dy in pairs])
        return gradients

    def gradient(self, forward: Forward, tensors: Sequence[Any], position: int, upstream: Upstream) -> Any:
        return self.run(forward, tensors, [position], upstream, Seen())[0]

    def transforms(self) -> Mapping[str, Transform]:
        return {
            "tf.function": lambda call, tensors, _: tf.function(call).get_concrete_function(list(tensors))
        }
