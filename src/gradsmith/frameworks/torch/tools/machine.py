"""The adapter that tells `gradsmith doctor` what torch finds on this machine."""

from pathlib import Path
from typing import final

import torch

from gradsmith import adapters
from gradsmith.frameworks.torch.eager import native
from gradsmith.frameworks.torch.fused import threads


@final
class Machine(adapters.Machine):
    """torch's `Machine`."""

    def thread_pool(self) -> str:
        if threads.pool() is None:
            return "torch's OpenMP pool was not found, so kernels run serially"
        return f"torch's OpenMP pool, {threads.count()} thread(s)"

    def native_part(self) -> str:
        return f"CPU kernels run with {native.status()}"

    def build_native_part(self) -> Path:
        return native.compiled()

    def on_gpu(self) -> torch.Tensor | None:
        return torch.zeros(1, device="cuda") if torch.cuda.is_available() else None
