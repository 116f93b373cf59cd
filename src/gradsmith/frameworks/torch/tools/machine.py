"""What torch finds on this machine, for `gradsmith doctor`."""

import torch

from gradsmith.frameworks.torch.fused import threads


def thread_pool() -> str:
    if threads.pool() is None:
        return "torch's OpenMP pool was not found, so kernels run serially"
    return f"torch's OpenMP pool, {threads.count()} thread(s)"


def on_gpu() -> torch.Tensor | None:
    """A tensor on the current GPU, if there is one."""
    return torch.zeros(1, device="cuda") if torch.cuda.is_available() else None
