"""The adapter that tells `gradsmith doctor` what torch finds on this machine."""

from typing import final

import torch

from gradsmith import adapters
from gradsmith.frameworks.torch.fused import threads


@final
class Machine(adapters.Machine):
    """torch's `Machine`."""

    def thread_pool(self) -> str:
        if threads.pool() is None:
            return "torch's OpenMP pool was not found, so kernels run serially"
        return f"torch's OpenMP pool, {threads.count()} thread(s)"

    def on_gpu(self) -> torch.Tensor | None:
        return torch.zeros(1, device="cuda") if torch.cuda.is_available() else None
