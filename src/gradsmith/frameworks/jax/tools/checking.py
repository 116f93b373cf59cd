"""`gs.check` on JAX callables."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradsmith.adapters import checking
from gradsmith.adapters.checking import Array, Forward, Opened, Seen, Transform, Upstream


class Adapter(checking.Adapter):
    # float64 needs a global switch, which changes what users' code computes.
    dtypes = ("float32", "float16", "bfloat16", *(["float64"] if jax.config.jax_enable_x64 else []))  # type: ignore[attr-defined]
    symptoms: ClassVar[Mapping[str, str]] = {
        "same container (pytree) structure": "grad-count",
        "bwd rule must produce an output with the same": "unreduced-grad",
    }
    is_mutable = False

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)

    def tensor(self, array: Array, dtype: str, like: Any = None) -> jax.Array:
        # Cast by NumPy, since JAX would compile a cast for each shape.
        tensor: jax.Array = jax.device_put(np.array(array, jnp.dtype(dtype)))
        return tensor

    def open(self, subject: Any) -> Opened:
        if isinstance(subject, jax.custom_vjp):
            return Opened(subject, subject.fun, subject.bwd)
        if isinstance(subject, jax.custom_jvp):
            return Opened(subject, subject.fun, subject.jvp)
        return Opened(subject, subject)

    def session(self) -> AbstractContextManager[object]:
        quiet: AbstractContextManager[object] = jax.debug_nans(False)
        return quiet

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Any]:
        if upstream is None:
            forward(tensors)
            return []

        def of_wanted(*chosen: Any) -> list[Any]:
            given = dict(zip(wanted, chosen, strict=True))
            return forward([given.get(position, tensor) for position, tensor in enumerate(tensors)])

        results, pullback = jax.vjp(of_wanted, *(tensors[position] for position in wanted))
        dys = [
            np.zeros(result.shape, jax.dtypes.float0) if dy is None else dy
            for result, dy in zip(results, upstream(results), strict=True)
        ]
        gradients: Sequence[Any] = pullback(dys)
        return gradients

    def gradient(self, forward: Forward, tensors: Sequence[Any], position: int, upstream: Upstream) -> Any:
        return self.run(forward, tensors, [position], upstream, Seen())[0]

    def transforms(self) -> Mapping[str, Transform]:
        # Tracing is where code fails, so nothing needs to be compiled.
        return {
            "jax.vmap": lambda call, tensors, _: jax.eval_shape(
                jax.vmap(call), [np.stack([tensor, tensor]) for tensor in tensors]
            ),
            "jax.jit": lambda call, tensors, _: jax.eval_shape(call, list(tensors)),
        }
