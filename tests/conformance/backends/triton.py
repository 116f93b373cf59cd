"""The GPU's kernels, probe and launch code, on CPU tensors in Triton's interpreter."""

from contextlib import contextmanager

import numpy as np

from tests.conformance.backends.torch import Torch
from tests.kernels.gpu.interpreter import interpreted


class Triton(Torch):
    sizes = (1, 7, 8, 9, 16, 33, 130, 400, 1023, 1024, 1025, 2100)
    # Second derivatives are portable, and the eager tests call ops outside `on_path`.
    eager = second_order = False
    watching = staticmethod(interpreted)

    def __init__(self, name):
        self.name = name

    @contextmanager
    def on_path(self, inputs):
        has_elements = all(np.size(value) for value in inputs)
        with self.watching(may_go_portable=not has_elements) as log:
            yield
        assert log.started or not has_elements, "no kernel ran"


BACKENDS = [Triton("triton-kernels")]
