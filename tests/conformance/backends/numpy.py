import copy

import numpy as np

from tests.conformance.backend import Backend, Outcome, assert_same, is_float


class NumPy(Backend):
    name = "numpy"
    dtypes = ("float16", "float32", "float64")
    layers = second_order = functions = False

    def tensor(self, array):
        return array

    def array(self, tensor):
        return tensor

    def seed(self, seed):
        np.random.seed(seed)

    def run(self, op, *inputs, dy=None, **options):
        before, state = copy.deepcopy((*inputs, dy)), np.random.get_state()
        value = op(*inputs, **options)
        # With no tape, the same draw needs the same state.
        np.random.set_state(state)
        gradients = op.vjp(1.0 if dy is None else dy, *inputs, **options)
        for now, then in zip((*inputs, dy), before, strict=True):
            if isinstance(now, np.ndarray):
                assert_same(now, then)
        return Outcome(
            value, tuple(g if is_float(x) else None for g, x in zip(gradients, inputs, strict=False))
        )


BACKENDS = [NumPy()]
