"""The function that calls a Triton kernel on torch tensors. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradsmith.compiler.memo import picker
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import buffers
from gradsmith.frameworks.torch.fused.buffers import Allocation
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.kernels.gpu.grid import ALIGNMENT, CHANNEL_KINDS, AnyGrid
from gradsmith.kernels.layout import Kind
from gradsmith.runtime.schedule import Loop, Runner

if TYPE_CHECKING:
    from gradsmith.kernels.gpu.kernel import Start


def step(loop: Loop, start: "Start", grid: AnyGrid, device: torch.device) -> Runner:
    queued, footprints = (
        Queued(start, grid, buffers.allocations(loop.work), device),
        buffers.footprints(loop.work),
    )
    checks = [(position, *footprint) for position, footprint in footprints.items()]
    numbers = [position for position in range(len(loop.inputs)) if position not in footprints]

    def run(values: Sequence[Any]) -> list[Tensor]:
        for position, item_size, items, _ in checks:
            tensor = values[position]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + items) * item_size:
                footprints[position].check(tensor)
        for position in numbers:
            if type(values[position]) is not float:
                # A 0-d tensor on the CPU travels as a number.
                values = [*values[:position], float(values[position].item()), *values[position + 1 :]]
        return queued(values)

    return run


class Queued:
    """A kernel on one grid. It takes operands as the grid describes them, and returns new outputs."""

    def __init__(
        self, start: "Start", grid: AnyGrid, allocations: Sequence[Allocation], device: torch.device
    ):
        self._integers, self._device, self._index = grid.integers, device, device.index
        with current(device):
            self._start = start(grid.programs)
        self._vectors = [
            (position, grid.length(access))
            for position, access in enumerate(grid.inputs)
            if access.kind in (Kind.FULL, Kind.SEQUENCE, *CHANNEL_KINDS)
        ]
        self._read = picker([at for at, access in enumerate(grid.inputs) if access.kind is not Kind.UNREAD])
        scratch = [Allocation((length,), (1,), DTYPES[grid.key.compute]) for length in grid.scratch]
        self._allocations, self._count, self._totals = [*allocations, *scratch], len(allocations), []
        for position, access in enumerate(grid.outputs):
            if (shape := grid.partial_shape(access)) is not None:
                strides = (shape[1] * shape[2], shape[2], 1)
                dtype = DTYPES[grid.key.outputs[position].dtype]
                self._allocations[position] = Allocation(shape, strides, dtype)
                combine = torch.amax if access.statistic == "amax" else torch.sum
                self._totals.append((position, combine, allocations[position]))

    def __call__(self, values: Sequence[Any]) -> list[Tensor]:
        device, arguments = self._device, list(values)
        for position, length in self._vectors:
            # A slice can start anywhere, and a vector load from there would fault.
            if arguments[position].data_ptr() % ALIGNMENT:
                arguments[position] = arguments[position].as_strided((length,), (1,)).clone()
        outputs = [allocation.on(device) for allocation in self._allocations]
        # Switching devices costs microseconds, even to the one that is current.
        if self._index is None or torch.cuda.current_device() == self._index:
            self._start(*self._read(arguments), *outputs, *self._integers)
        else:
            with current(device):
                self._start(*self._read(arguments), *outputs, *self._integers)
        for position, combine, (shape, strides, dtype) in self._totals:
            total = portable.rounded(combine(outputs[position], (0, 2)), dtype)
            outputs[position] = total.as_strided(shape, strides)
        return outputs[: self._count]


def current(device: torch.device) -> Any:
    """A context that makes the device current. Triton launches on that one, wherever the tensors are."""
    return torch.cuda.device(-1 if device.index is None else device.index)
