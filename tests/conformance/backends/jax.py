from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np

from tests.conformance.backend import Backend, Outcome, is_float


def precision_for(*arrays):
    """float64 is a global switch in JAX, which other tests must find as it was."""
    is_wide = any(getattr(array, "dtype", None) == np.float64 for array in arrays)
    return jax.enable_x64() if is_wide else nullcontext()


class Jax(Backend):
    """Forward and backward in one `jit`, with numbers as constants: there XLA has the most to rewrite."""

    name = "jax"
    layers = False
    long_scans = forward_mode = True
    rounds_each_step = False
    flushes_denormals = True
    random_ops = 16

    def __init__(self):
        self.seed(0)

    def tensor(self, array):
        return jnp.asarray(array)

    def array(self, tensor):
        return None if tensor is None else np.asarray(tensor)

    def seed(self, seed):
        self.seeds = np.random.default_rng(seed)

    def run(self, op, *inputs, dy=None, **options):
        def both(floats, others, dy, key):
            def forward(floats):
                return op(*{**dict(enumerate(inputs)), **floats, **others}.values(), key=key, **options)

            y, pullback = jax.vjp(forward, floats)
            return y, pullback(jnp.ones_like(y) if dy is None else dy)[0]

        arrays = {position: x for position, x in enumerate(inputs) if isinstance(x, np.ndarray)}
        floats = {position: x for position, x in arrays.items() if is_float(x)}
        others = {position: x for position, x in arrays.items() if not is_float(x)}
        # Arrays are immutable, so nothing can have been modified.
        with precision_for(*inputs):
            y, gradients = jax.jit(both)(
                floats, others, dy, self.seeds.integers(2**32, size=2, dtype=np.uint32)
            )
        return Outcome(self.array(y), tuple(self.array(gradients.get(i)) for i in range(len(inputs))))

    def second_derivative(self, op, x, *others):
        first = jax.grad(lambda inputs: op(*inputs).sum())
        return self.array(jax.jit(jax.grad(lambda inputs: first(inputs)[0].sum()))((x, *others))[0])

    def tangent(self, op, inputs, directions):
        with precision_for(*inputs):
            return self.array(jax.jit(lambda *both: jax.jvp(op, *both)[1])(inputs, directions))


BACKENDS = [Jax()]
