"""The adapter through which `gs.check` runs JAX callables."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np

from gradsmith import adapters
from gradsmith.adapters import checking
from gradsmith.adapters.checking import Job, Opened, RuleCall, Transform
from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo


@final
class Checker(adapters.Checker):
    """JAX's `Checker`, on `jax.vjp`."""

    # float64 needs a global switch, which changes what users' code computes.
    dtypes = ("float32", "float16", "bfloat16", *(["float64"] if jax.config.jax_enable_x64 else []))  # type: ignore[attr-defined]
    symptoms: ClassVar[Mapping[str, str]] = {
        "same container (pytree) structure": "grad-count",
        "bwd rule must produce an output with the same": "unreduced-grad",
    }
    is_mutable = False
    has_two_forwards = True
    tensor_type = jax.Array

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)

    def tensor(self, array: Array, dtype: str, like: Any = None) -> jax.Array:
        # Cast by NumPy, since JAX would compile a cast for each shape.
        tensor: jax.Array = jax.device_put(np.array(array, jnp.dtype(dtype)))
        return tensor

    def has_rule(self, value: object) -> bool:
        return isinstance(value, jax.custom_vjp | jax.custom_jvp)

    def open(self, subject: Any) -> Opened:
        if isinstance(subject, jax.custom_vjp):
            return Opened(subject, subject.fun, subject.bwd)
        if isinstance(subject, jax.custom_jvp):
            return Opened(subject, subject.fun, subject.jvp)
        return Opened(subject, subject)

    def set_modes(self, undo: Undo) -> None:
        undo.enter_context(jax.debug_nans(False))

    def run(self, job: Job) -> Sequence[Any]:
        if not job.has_backward:
            job.forward(job.tensors)
            return []
        sources = [job.tensors[position] for position in job.wanted]
        results, pullback = jax.vjp(lambda *chosen: job.forward_with(job.wanted, chosen), *sources)
        dys = [
            np.zeros(result.shape, jax.dtypes.float0) if dy is None else dy
            for result, dy in zip(results, job.upstream(results), strict=True)
        ]
        gradients: Sequence[Any] = pullback(dys)
        return gradients

    def rule_call(self, frame: FrameType) -> RuleCall | None:
        if frame.f_code.co_name != "__call__" or not self.has_rule(frame.f_locals.get("self")):
            return None
        call = checking.users_call(frame)
        # Under `jit` or `vmap`, its arguments have no values to keep.
        leaves = jax.tree.leaves((call.args, dict(call.kwargs))) if call else []
        return None if any(isinstance(one, jax.core.Tracer) for one in leaves) else call

    def transforms(self) -> Mapping[str, Transform]:
        # Tracing is where code fails, so nothing needs to be compiled.
        return {
            "under `jax.vmap`": lambda call, tensors, _: jax.eval_shape(
                jax.vmap(call), [np.stack([tensor, tensor]) for tensor in tensors]
            ),
            "under `jax.jit`": lambda call, tensors, _: jax.eval_shape(call, list(tensors)),
        }
