"""torch's CPU kernels, called by the native node."""

from contextlib import contextmanager

import numpy as np

from tests.conformance.backends.torch import Torch, only
from tests.frameworks.torch.nodes import using_node


class Native(Torch):
    # `torch-kernels` tests the kernels themselves, and each new op takes time to compile.
    random_ops = 12
    primitives = False

    def __init__(self):
        super().__init__("kernels")
        self.name = "native-kernels"

    @contextmanager
    def setting(self):
        with using_node(True) as self.log:
            yield

    @contextmanager
    def on_path(self, inputs):
        if not all(np.size(value) for value in inputs):
            yield
            return
        before = self.log.by_node
        self.log.asked.clear()
        with only("kernels"):
            yield
        # Python keeps a call whose number may be lost, to warn of it.
        is_tiny = any(isinstance(value, float) and 0 < abs(value) < 1e-7 for value in inputs)
        assert self.log.by_node > before or is_tiny, "the node did not run"
        assert "gradients" not in self.log.asked, "the node handed backward to Python"


BACKENDS = [Native()]
