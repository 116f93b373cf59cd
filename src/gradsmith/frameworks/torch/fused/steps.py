"""The steps of a schedule, as functions on plain tensors. A loop with no kernel runs on torch's operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import bits, buffers, gpu
from gradsmith.frameworks.torch.fused.buffers import Allocation, Extent
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.kernels import cpu
from gradsmith.language.config import KERNELS_OFF, kernels_enabled
from gradsmith.runtime.backend import Fused
from gradsmith.runtime.route import Pass
from gradsmith.runtime.schedule import Expand, Loop, Reduce, Runner


@dataclass(frozen=True)
class Steps(Fused):
    device: torch.device
    # As at the op's call. CUDA's backward runs on a thread of autograd's, which does not see `gs.config`.
    kernels: bool

    def why_no_kernel(self, graph: Graph) -> str | None:
        if not (self.kernels and kernels_enabled()):
            return KERNELS_OFF
        return gpu.why_no_kernel(graph, self.device) if gpu.serves(self.device) else cpu.why_not(graph)

    def loop(self, step: Loop) -> Runner:
        without_kernel = partial(self._evaluate, step.work, buffers.allocations(step.work))
        if self.kernels and kernels_enabled() and gpu.serves(self.device):
            return gpu.step(step, self.device, without_kernel)
        if self.why_no_kernel(step.work.graph) is None:
            from gradsmith.frameworks.torch.fused import launch

            try:
                return launch.step(step)
            except cpu.CannotLoad as error:
                cpu.give_up(step.work.graph, error)
        return without_kernel

    def expand(self, step: Expand) -> Runner:
        extent, (shape, dtype, strides) = Extent.of(step.source, step.label), step.target
        allocation = Allocation(shape, strides or (), DTYPES[dtype])

        def run(values: Sequence[Tensor]) -> list[Tensor]:
            extent.check(values[0])
            return [allocation.on(self.device).copy_(values[0])]

        return run

    def reduce(self, step: Reduce) -> Runner:
        shape, dtype = step.target.shape, DTYPES[step.target.dtype]
        return lambda values: [portable.rounded(values[0].sum_to_size(shape), dtype).contiguous()]

    def _evaluate(self, work: Pass, allocations: Sequence[Allocation], values: Sequence[Any]) -> list[Tensor]:
        """The outputs are laid out as a kernel's would be, since the next step may be a kernel."""
        frame, device = work.frame, self.device
        values = [
            bits.unpack(value, frame, device) if node.is_condition else value
            for node, value in zip(work.graph.inputs, values, strict=True)
        ]
        finished: list[Tensor] = []
        results = portable.evaluate(work.graph, values, DTYPES[work.compute], device)
        for node, result, allocation in zip(work.graph.outputs, results, allocations, strict=True):
            if node.is_condition:
                finished.append(bits.pack(result, frame))
                continue
            shape, strides, dtype = allocation
            summed = result if shape == frame.shape else result.expand(frame.shape).sum_to_size(shape)
            result = portable.rounded(summed, dtype)
            is_shared = any(result is other for other in (*values, *finished))
            fits = not is_shared and result.shape == shape and result.stride() == strides
            finished.append(result if fits else allocation.on(device).copy_(result))
        return finished
