"""The choice between a Triton kernel and the portable path, for a loop on a GPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.memo import per_graph
from gradsmith.errors import how_to_install, warn
from gradsmith.frameworks.torch.fused import gpu_launch, gpu_probe
from gradsmith.kernels import gpu
from gradsmith.kernels.gpu import rows
from gradsmith.kernels.gpu.grid import AnyGrid, Grid, KernelKey, shares_channels
from gradsmith.kernels.gpu.scans import ScanGrid
from gradsmith.kernels.runs import runs_in
from gradsmith.runtime.route import Pass
from gradsmith.runtime.schedule import Kernels, Loop, Runner

if TYPE_CHECKING:
    from gradsmith.kernels.gpu.kernel import Start

PATH = "fused Triton kernels, because the inputs are plain CUDA tensors in eager mode"

_warned: set[str] = set()


@per_graph
def _failures(graph: Graph) -> dict[torch.device, str]:
    return {}


@per_graph
def _kernels(graph: Graph, device: torch.device) -> "dict[KernelKey, Start]":
    """The graph's kernels that have passed the probe on this device."""
    return {}


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def abilities(are_on: bool) -> Kernels:
    return Kernels(shares_channels, reduce=are_on and not gpu.unavailable(), split=rows.split)


def why_no_kernel(work: Pass, device: torch.device) -> str | None:
    if torch.version.hip is not None:
        return "there are no kernels for ROCm"
    if (reason := gpu.unavailable() or rows.obstacle(work.graph, work.frame)) is not None:
        return reason
    from gradsmith.kernels.gpu.kernel import is_too_large

    earlier, last = rows.split(work.graph, work.frame)
    graphs = [*(graph for graph, _ in earlier), last]
    if any(map(is_too_large, graphs)):
        return "the op is too long for a kernel to compile quickly"
    return next(filter(None, (_failures(graph).get(device) for graph in graphs)), None)


def step(loop: Loop, device: torch.device, portable: Runner) -> Runner:
    work = loop.work
    if (reason := why_no_kernel(work, device)) is not None:
        if reason == gpu.unavailable():
            _warn_once(reason, how_to_install("gpu"))
        return portable
    grid, kernels = _grid(loop), _kernels(work.graph, device)
    if grid.key not in kernels:
        with gpu_launch.current(device):
            if torch.cuda.is_current_stream_capturing():
                return _Postponed(loop, device, portable)
            if (start := _proven(work.graph, grid, device)) is None:
                return portable
        kernels[grid.key] = start
    return gpu_launch.step(loop, kernels[grid.key], grid, device)


def _grid(loop: Loop) -> AnyGrid:
    graph, compute, frame = loop.work.graph, loop.work.compute, loop.work.frame
    if isinstance(graph, Scan):
        return ScanGrid(graph, compute, ScanGrid.shape_of(graph, frame), loop.reads, loop.writes)
    if runs_in(graph):
        return rows.RowGrid(compute, *rows.matrix_of(graph, frame), loop.reads, loop.writes)
    return Grid(compute, frame.size, loop.reads, loop.writes)


class _Postponed:
    """A loop whose kernel is not chosen yet. The probe would ruin the capture of a CUDA graph, by waiting."""

    def __init__(self, loop: Loop, device: torch.device, portable: Runner):
        self._loop, self._device, self._portable = loop, device, portable
        self._chosen: Runner | None = None

    def __call__(self, values: Sequence[Any]) -> Sequence[Tensor]:
        if self._chosen is None:
            chosen = step(self._loop, self._device, self._portable)
            if isinstance(chosen, _Postponed):
                _warn_once(
                    "a new kernel cannot be checked while a CUDA graph is being captured",
                    "Run forward and backward once before the capture.",
                )
                return self._portable(values)
            self._chosen = chosen
        return self._chosen(values)


def _proven(graph: Graph, grid: AnyGrid, device: torch.device) -> "Start | None":
    from gradsmith.kernels.gpu.kernel import Kernel

    try:
        start = Kernel(graph, grid.key).load()
        with torch.no_grad():
            mismatch = gpu_probe.mismatch(graph, grid.sample(), start, device)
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
    _failures(graph)[device] = reason
    _warn_once(reason, fix)
    return None


def _warn_once(reason: str, fix: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warn(f"An op takes the portable path on the GPU, which is slower, because {reason}.\n{fix}")
