"""Chooses between a Triton kernel and the portable path, for a pass on a GPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph
from gradsmith.errors import warn
from gradsmith.frameworks.torch.fused import gpu_launch, gpu_probe
from gradsmith.kernels import gpu
from gradsmith.kernels.gpu.grid import Signature

if TYPE_CHECKING:
    from gradsmith.frameworks.torch.fused.steps import Pass, Step
    from gradsmith.kernels.gpu.kernel import Start

PATH = "fused Triton kernels, because the inputs are plain CUDA tensors in eager mode"

_warned: set[str] = set()


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def why_no_kernel(work: "Pass") -> str | None:
    if torch.version.hip is not None:
        return "there are no kernels for ROCm"
    if (reason := gpu.unavailable()) is not None:
        return reason
    from gradsmith.kernels.gpu.kernel import is_too_large

    if is_too_large(work.graph):
        return "the op is too long for a kernel to compile quickly"
    failure: str | None = work.graph.cache.get(("triton failure", work.device))
    return failure


def step(work: "Pass", values: Sequence[Any], portable: "Step") -> "Step":
    """A function for these values, and for any others with the same dtypes, shapes, strides and devices."""
    if (reason := why_no_kernel(work)) is not None:
        if reason == gpu.unavailable():
            _warn_once(reason, 'Install gradsmith with the extra: `pip install ".[gpu]"` in its checkout.')
        return portable
    launch = gpu_launch.Launch(work, values)
    key = (launch.grid.signature, work.device)
    if key not in work.graph.cache:
        with gpu_launch.current(work.device):
            if torch.cuda.is_current_stream_capturing():
                return _Postponed(work, portable)
            if (start := _proven(work.graph, *key)) is None:
                return portable
        work.graph.cache[key] = start
    return launch.step(work.graph.cache[key])


class _Postponed:
    """The probe waits for the device, which would ruin the capture of a CUDA graph."""

    def __init__(self, work: "Pass", portable: "Step"):
        self._work, self._portable = work, portable
        self._chosen: Step | None = None

    def __call__(self, values: Sequence[Any]) -> Sequence[Tensor]:
        if self._chosen is None:
            chosen = step(self._work, values, self._portable)
            if isinstance(chosen, _Postponed):
                _warn_once(
                    "a new kernel cannot be checked while a CUDA graph is being captured",
                    "Run forward and backward once before the capture.",
                )
                return self._portable(values)
            self._chosen = chosen
        return self._chosen(values)


def _proven(graph: Graph, signature: Signature, device: torch.device) -> "Start | None":
    from gradsmith.kernels.gpu.kernel import Kernel

    try:
        start = Kernel(graph, signature).load()
        with torch.no_grad():
            mismatch = gpu_probe.mismatch(graph, signature, start, device)
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernel, and callers catch it to try a smaller batch.
    except Exception as error:  # Triton's compiler, the C compiler and the driver share no class of error.
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"Triton failed to build or run a kernel ({type(error).__name__}: {last_line})"
        fix = "Check that a C compiler is installed, and that this Triton supports the GPU and its driver."
    else:
        if mismatch is None:
            return start
        reason = f"a kernel of `{graph.name}` differed from the portable path in {mismatch}"
        fix = "Please report this, with the op and the output of `gradsmith doctor`."
    graph.cache["triton failure", device] = reason
    _warn_once(reason, fix)
    return None


def _warn_once(reason: str, fix: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warn(f"An op takes the portable path on the GPU, which is slower, because {reason}.\n{fix}")
