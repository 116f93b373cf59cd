"""Calls a Triton kernel on torch tensors. Nothing here waits for the device."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused.buffers import Allocation, Buffers
from gradsmith.frameworks.torch.tensors import DTYPES, name_of
from gradsmith.kernels.gpu.grid import ALIGNMENT, CHANNEL_KINDS, Grid
from gradsmith.kernels.layout import Access, Kind

if TYPE_CHECKING:
    from gradsmith.frameworks.torch.fused.steps import Pass
    from gradsmith.kernels.gpu.kernel import Start


class Launch:
    """A pass as a grid, and what its tensors need before and after the kernel."""

    def __init__(self, work: "Pass", values: Sequence[Any]):
        self._device = work.device
        # As in torch's own operators, a 0-d tensor on the CPU travels as a number.
        self._on_host = [
            i for i, v in enumerate(values) if isinstance(v, Tensor) and v.is_cpu and not v.dim()
        ]
        self._buffers = buffers = Buffers(
            work, self._with_numbers(values), partial(_empty, work.device), _shares_channels
        )
        self.grid = Grid(name_of(work.compute), work.frame.size, buffers.inputs, buffers.outputs)

    def step(self, start: "Start") -> "partial[list[Tensor]]":
        return partial(self._run, Queued(start, self.grid, self._buffers.allocations, self._device))

    def _run(self, queued: "Queued", values: Sequence[Any]) -> list[Tensor]:
        return self._buffers.finished(queued(self._buffers.readable(self._with_numbers(values))))

    def _with_numbers(self, values: Sequence[Any]) -> Sequence[Any]:
        if not self._on_host:
            return values
        return [float(value.item()) if i in self._on_host else value for i, value in enumerate(values)]


class Queued:
    """A kernel on one grid. It takes operands as the grid describes them, and returns new outputs."""

    def __init__(self, start: "Start", grid: Grid, allocations: Sequence[Allocation], device: torch.device):
        self._integers, self._device = grid.integers, device
        with current(device):
            self._start = start(grid.programs)
        self._vectors = [
            (position, grid.size if access.kind is Kind.FULL else access.channels)
            for position, access in enumerate(grid.inputs)
            if access.kind is Kind.FULL or access.kind in CHANNEL_KINDS
        ]
        self._allocations, self._totals = list(allocations), []
        for position, access in enumerate(grid.outputs):
            if (shape := grid.partial_shape(access)) is not None:
                strides = (shape[1] * shape[2], shape[2], 1)
                self._allocations[position] = Allocation(shape, strides, DTYPES[grid.signature.compute])
                self._totals.append((position, allocations[position]))

    def __call__(self, values: Sequence[Any]) -> list[Tensor]:
        device, arguments = self._device, list(values)
        for position, length in self._vectors:
            # A slice can start anywhere, and a vector load from there would fault.
            if arguments[position].data_ptr() % ALIGNMENT:
                arguments[position] = arguments[position].as_strided((length,), (1,)).clone()
        outputs = [_empty(device, *allocation) for allocation in self._allocations]
        with current(device):
            self._start(*arguments, *outputs, *self._integers)
        for position, (shape, strides, dtype) in self._totals:
            outputs[position] = portable.rounded(outputs[position].sum((0, 2)), dtype).as_strided(
                shape, strides
            )
        return outputs


def current(device: torch.device) -> Any:
    """Triton launches on the current stream of the current device, wherever the tensors are."""
    return torch.cuda.device(-1 if device.index is None else device.index)


def _empty(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _shares_channels(access: Access, earlier: Sequence[Access]) -> bool:
    layouts = {(one.channels, one.inner) for one in (access, *earlier) if one.kind in CHANNEL_KINDS}
    return len(layouts) <= 1
