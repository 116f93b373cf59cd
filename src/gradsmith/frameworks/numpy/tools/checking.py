"""The adapter through which `gs.check` runs a gradsmith op on NumPy arrays."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np

from gradsmith import adapters
from gradsmith.adapters.checking import Job, Opened
from gradsmith.adapters.models import Array


@final
class Checker(adapters.Checker):
    """NumPy's `Checker`. It has no tape, so the subject must be an op, whose `vjp` gives the gradients."""

    dtypes = ("float32", "float64", "float16")
    tensor_type = np.ndarray

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Array:
        return np.array(array, dtype)

    def open(self, subject: Any) -> Opened:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = subject(*args, **kwargs)
            # Each is a new object, so that `run` can tell which of them have been used.
            result = tuple(map(np.array, result)) if isinstance(result, tuple) else np.asarray(result)
            self._last_call = subject, args, kwargs, result
            return result

        return Opened(call, subject)

    def run(self, job: Job) -> Sequence[Any]:
        results = job.forward(job.tensors)
        if not job.has_backward:
            return []
        op, args, kwargs, returned = self._last_call
        # `vjp` draws afresh, and must draw what the value did.
        np.random.seed(self._seed)
        dys = dict(zip(map(id, results), job.upstream(results), strict=True))
        dy = tuple(dys.get(id(one)) for one in returned) if isinstance(returned, tuple) else dys[id(returned)]
        gradients = op.vjp(dy, *args, **kwargs)
        inputs = op._definition.signature.bind(args, kwargs).inputs
        by_input = {id(value): gradient for value, gradient in zip(inputs, gradients, strict=True)}
        return [by_input.get(id(job.tensors[position])) for position in job.wanted]

    def gradient(self, job: Job) -> Any:
        raise NotImplementedError("`vjp` on NumPy arrays cannot be differentiated")

    def seed(self, seed: int) -> None:
        self._seed = seed
