"""Calls a CPU kernel on torch tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import bits, portable, threads
from gradsmith.frameworks.torch.private import empty_on_cpu
from gradsmith.frameworks.torch.tensors import name_of
from gradsmith.kernels.cpu.kernel import prepare
from gradsmith.kernels.layout import Access, Kind

if TYPE_CHECKING:
    from gradsmith.frameworks.torch.steps import Output, Pass

_Fix = tuple[int, Callable[[Tensor], Tensor]]


class Launch:
    """All that can be worked out from dtypes, shapes and strides is worked out here, once."""

    def __init__(self, work: "Pass", values: Sequence[Any]):
        self._work = work
        # For each tensor: its position, its item size, and the items from its first to its last.
        self._extents = [(i, v.itemsize, _extent(v)) for i, v in enumerate(values) if isinstance(v, Tensor)]
        self._copies: list[_Fix] = []
        self._sums: list[_Fix] = []
        self._allocations: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = []
        inputs = [self._input(position, value) for position, value in enumerate(values)]
        outputs = [self._output(output) for output in work.outputs]
        for _ in work.graph.outputs[len(outputs) :]:
            shape = bits.shape_for(work.frame)
            self._allocations.append((shape, (1,) * len(shape), torch.uint8))
            outputs.append(Access(Kind.BITS))
        kernel, self._geometry = prepare(
            work.graph, name_of(work.compute), work.frame.size, inputs, outputs, threads.pool()
        )
        self._kernel = kernel.call

    def run(self, values: Sequence[Any]) -> list[Tensor]:
        for position, size, extent in self._extents:
            tensor = values[position]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + extent) * size:
                raise self._short_storage(position)
        if self._copies:
            values = _fixed(list(values), self._copies)
        arguments = [value if type(value) is float else value.data_ptr() for value in values]
        outputs = []
        for shape, strides, dtype in self._allocations:
            output = empty_on_cpu(shape, strides, dtype)
            outputs.append(output)
            arguments.append(output.data_ptr())
        if self._kernel(self._geometry.address, threads.count(), *arguments):
            raise MemoryError(f"no memory for the partial sums of `{self._work.graph.name}`")
        return _fixed(outputs, self._sums) if self._sums else outputs

    def _input(self, position: int, value: Any) -> Access:
        if not isinstance(value, Tensor):
            return Access(Kind.NUMBER)
        if self._work.graph.inputs[position].is_condition:
            if value.shape != bits.shape_for(self._work.frame):
                raise ValueError(f"{tuple(value.shape)} is not the shape of these bits")
            if value.dtype != torch.uint8 or not value.is_contiguous():
                self._copies.append((position, lambda packed: packed.to(torch.uint8).contiguous()))
            return Access(Kind.BITS)
        frame = self._work.frame
        access = frame.access(value.shape, value.stride(), name_of(value.dtype))
        if access is not None:
            return access
        # A dense copy may be enough. If not, broadcast it too.
        dtype = value.dtype if value.is_floating_point() else self._work.compute
        shape, access = self._reachable(tuple(value.shape), dtype)
        self._copies.append((position, partial(_copy, shape, frame.dense_strides(shape), dtype)))
        return access

    def _output(self, output: "Output") -> Access:
        shape, access = self._reachable(*output)
        dtype = output.dtype
        if shape != output.shape:
            dtype = self._work.compute
            access = Access(Kind.FULL, name_of(dtype))
            self._sums.append((len(self._allocations), partial(_sum, *output)))
        self._allocations.append((shape, self._work.frame.dense_strides(shape), dtype))
        return access

    def _reachable(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], Access]:
        """`shape` if the kernel can reach a dense tensor of it, or else the result's shape."""
        frame = self._work.frame
        access = frame.access(shape, frame.dense_strides(shape), name_of(dtype))
        return (frame.shape, Access(Kind.FULL, name_of(dtype))) if access is None else (shape, access)

    def _short_storage(self, position: int) -> GradsmithError:
        graph = self._work.graph
        return GradsmithError(
            f"`{graph.inputs[position].attr}` of `{graph.name}` is larger than its storage, which has been "
            f"resized or freed.\nRestore the storage before the op or its backward runs."
        )


def _extent(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _fixed(tensors: list[Any], fixes: Sequence[_Fix]) -> list[Any]:
    for position, fix in fixes:
        tensors[position] = fix(tensors[position])
    return tensors


def _copy(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return empty_on_cpu(shape, strides, dtype).copy_(tensor)


def _sum(shape: Sequence[int], dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return portable.rounded(tensor.sum_to_size(shape), dtype)
