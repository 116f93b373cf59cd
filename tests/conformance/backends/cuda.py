"""Both paths on a real GPU, for `make test-gpu`."""

import torch

from tests.conformance.backends.torch import Torch
from tests.conformance.backends.triton import Triton
from tests.kernels.gpu.watching import require_gpu, watching

require_gpu()


class OnGpu(Torch):
    def tensor(self, array):
        on_host = super().tensor(array)
        storage = on_host.untyped_storage().cuda()
        empty = torch.empty(0, dtype=on_host.dtype, device="cuda")
        return empty.set_(storage, 0, on_host.shape, on_host.stride())

    def wrap(self, module):
        return module.cuda()


class Kernels(OnGpu, Triton):
    sizes = (*Triton.sizes, 40_001)
    watching = staticmethod(watching)


class Portable(OnGpu):
    def __init__(self):
        self.name, self.path = "cuda-portable", "portable"


BACKENDS = [Kernels("cuda-kernels"), Portable()]
