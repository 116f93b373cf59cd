"""`gs.check` on NumPy arrays. With no tape, the subject can only be a gradsmith op."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.adapters import checking
from gradsmith.adapters.checking import Array, Forward, Opened, Seen, Upstream


class Adapter(checking.Adapter):
    dtypes = ("float32", "float64", "float16")

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Array:
        return np.array(array, dtype)

    def open(self, subject: Any) -> Opened:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._last_call = subject, args, kwargs
            return subject(*args, **kwargs)

        return Opened(call, subject)

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Any]:
        results = forward(tensors)
        if upstream is None:
            return []
        op, args, kwargs = self._last_call
        # `vjp` draws afresh, and must draw what the value did.
        np.random.seed(self._seed)
        gradients = op.vjp(*upstream(results), *args, **kwargs)
        inputs = op._definition.signature.bind(args, kwargs).inputs
        by_input = {id(value): gradient for value, gradient in zip(inputs, gradients, strict=True)}
        return [by_input.get(id(tensors[position])) for position in wanted]

    def seed(self, seed: int) -> None:
        self._seed = seed
