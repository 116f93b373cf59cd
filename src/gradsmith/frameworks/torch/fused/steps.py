"""The steps of a schedule, as functions on plain tensors. A loop with no kernel runs on torch's operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.frameworks.torch import distributed, portable
from gradsmith.frameworks.torch.fused import bits, buffers, gpu
from gradsmith.frameworks.torch.fused.buffers import Allocation, Footprint
from gradsmith.frameworks.torch.tensors import DTYPES, broadcast, has_device
from gradsmith.kernels import cpu
from gradsmith.kernels.layout import Kind
from gradsmith.language.config import KERNELS_OFF, kernels_enabled
from gradsmith.runtime.backend import Fused
from gradsmith.runtime.operands import one_step
from gradsmith.runtime.route import Pass, Spec
from gradsmith.runtime.scans.stepping import Stepper
from gradsmith.runtime.schedule import Expand, Kernels, Loop, Reduce, Runner

DEVICES = ("cpu", "cuda")


def looped(scan: Any, values: Sequence[Any], compute: torch.dtype, device: torch.device) -> list[Tensor]:
    """A scan's outputs in the dtype `compute`, from a Python loop over torch's operators."""
    shape = broadcast([value.shape for value in values if isinstance(value, Tensor)])
    step = one_step(shape, scan.axis)

    def evaluate(graph: Graph, given: Sequence[Any]) -> list[Tensor]:
        results = portable.evaluate(graph, given, compute, device)
        return [distributed.replicated(result, values).expand(step) for result in results]

    def joined(steps: list[Tensor]) -> Tensor:
        return torch.cat(steps, scan.axis) if steps else torch.empty(shape, dtype=compute, device=device)

    return Stepper(scan, evaluate).run(values, shape[scan.axis], joined)


@dataclass(frozen=True)
class Steps(Fused):
    """The maker of a schedule's steps, for one device."""

    device: torch.device
    # As at the op's call. CUDA's backward runs on a thread of autograd's, which does not see `gs.config`.
    kernels: bool

    @property
    def abilities(self) -> Kernels:
        are_on = self.kernels and kernels_enabled()
        if gpu.serves(self.device):
            return gpu.abilities(are_on)
        return Kernels(reduce=are_on and not cpu.unavailable())

    def spec_of(self, value: Any) -> Spec:
        return Spec() if gpu.serves(self.device) and not has_device(value) else buffers.spec_of(value)

    def why_no_kernel(self, work: Pass) -> str | None:
        if not (self.kernels and kernels_enabled()):
            return KERNELS_OFF
        if gpu.serves(self.device):
            return gpu.why_no_kernel(work, self.device)
        return cpu.why_not(work.graph) or work.obstacle

    def loop(self, step: Loop) -> Runner:
        without_kernel = partial(self._evaluate, step, buffers.allocations(step.work))
        if self.kernels and kernels_enabled() and gpu.serves(self.device):
            return gpu.step(step, self.device, without_kernel)
        if self.why_no_kernel(step.work) is None:
            from gradsmith.frameworks.torch.fused import launch

            try:
                return launch.step(step)
            except cpu.CannotLoad as error:
                cpu.give_up(step.work.graph, error)
        return without_kernel

    def expand(self, step: Expand) -> Runner:
        footprint, (shape, dtype, strides) = Footprint.of(step.source, step.label), step.target
        allocation = Allocation(shape, strides or (), DTYPES[dtype])

        def run(values: Sequence[Tensor]) -> list[Tensor]:
            footprint.check(values[0])
            return [allocation.on(self.device).copy_(values[0])]

        return run

    def reduce(self, step: Reduce) -> Runner:
        shape, dtype = step.target.shape, DTYPES[step.target.dtype]
        return lambda values: [portable.rounded(values[0].sum_to_size(shape), dtype).contiguous()]

    def _evaluate(self, loop: Loop, allocations: Sequence[Allocation], values: Sequence[Any]) -> list[Tensor]:
        """Runs a loop without a kernel. The outputs are laid out as a kernel's, for the step that follows."""
        work, frame, device = loop.work, loop.work.frame, self.device
        values = [
            bits.unpack(value, frame, device) if node.is_condition else value
            for node, value in zip(work.graph.inputs, values, strict=True)
        ]
        finished: list[Tensor] = []
        is_scan = isinstance(work.graph, Scan)
        results = (looped if is_scan else portable.evaluate)(work.graph, values, DTYPES[work.compute], device)
        for access, result, allocation in zip(loop.writes, results, allocations, strict=True):
            if access.kind is Kind.BITS:
                finished.append(bits.pack(result, frame))
                continue
            shape, strides, dtype = allocation
            summed = result if shape == frame.shape or is_scan else result.expand(frame.shape)
            if access.statistic == "amax":
                summed = summed.amax([axis for axis, size in enumerate(shape) if size == 1], keepdim=True)
            elif shape != frame.shape:
                summed = summed.sum_to_size(shape)
            result = portable.rounded(summed, dtype)
            is_shared = any(result is other for other in (*values, *finished))
            fits = not (is_shared or is_scan) and result.shape == shape and result.stride() == strides
            finished.append(result if fits else allocation.on(device).copy_(result))
        return finished
