"""One elementwise pass over plain tensors of one layout, by a kernel or by torch's operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import bits, gpu
from gradsmith.kernels import cpu
from gradsmith.kernels.layout import Frame
from gradsmith.language.config import KERNELS_OFF, kernels_enabled

Step = Callable[[Sequence[Any]], Sequence[Tensor]]


class Output(NamedTuple):
    """An output is summed to `shape`. A condition has no such thing: it is packed into bits."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Pass:
    graph: Graph
    frame: Frame
    outputs: Sequence[Output]  # for the graph's floats, which come before its conditions
    compute: torch.dtype
    device: torch.device
    # As at the op's call. CUDA's backward runs on a thread of autograd's, which does not see `gs.config`.
    kernels: bool = True

    def why_no_kernel(self) -> str | None:
        if not (self.kernels and kernels_enabled()):
            return KERNELS_OFF
        if gpu.serves(self.device):
            return gpu.why_no_kernel(self)
        if self.device.type != "cpu":
            return f"there are no kernels for {self.device.type}"
        return cpu.why_not(self.graph)

    def step(self, values: Sequence[Any]) -> Step:
        """A function for these values, and for any others with the same dtypes, shapes and strides."""
        if self.kernels and kernels_enabled() and gpu.serves(self.device):
            return gpu.step(self, values, self._run_portable)
        if self.why_no_kernel() is not None:
            return self._run_portable
        from gradsmith.frameworks.torch.fused import launch

        try:
            return launch.step(self, values)
        except cpu.CannotLoad as error:
            cpu.give_up(error)
            return self._run_portable

    def _run_portable(self, values: Sequence[Any]) -> list[Tensor]:
        frame = self.frame
        values = [
            bits.unpack(value, frame, self.device) if node.is_condition else value
            for node, value in zip(self.graph.inputs, values, strict=True)
        ]
        results = portable.evaluate(self.graph, values, self.compute, self.device)
        finished: list[Tensor] = []
        for result, (shape, dtype) in zip(results, self.outputs, strict=False):
            summed = result if shape == frame.shape else result.expand(frame.shape).sum_to_size(shape)
            finished += portable.owned([portable.rounded(summed, dtype)], shape, [*values, *finished])
        return [*finished, *(bits.pack(result, frame) for result in results[len(finished) :])]
