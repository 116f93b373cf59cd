"""Fits torch tensors to a kernel: which inputs need a copy first, and which outputs a sum afterwards."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import bits
from gradsmith.frameworks.torch.tensors import name_of
from gradsmith.kernels.layout import Access, Kind

if TYPE_CHECKING:
    from gradsmith.frameworks.torch.fused.steps import Output, Pass

_Fix = tuple[int, Callable[[Tensor], Tensor]]


class Allocation(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class Buffers:
    """All that can be worked out from dtypes, shapes and strides is worked out here, once."""

    def __init__(
        self,
        work: "Pass",
        values: Sequence[Any],
        empty: Callable[..., Tensor],
        can_sum: Callable[[Access, Sequence[Access]], bool] = lambda access, earlier: True,
    ):
        """`empty` makes an Allocation. `can_sum` says if the kernel can fill an output beside others."""
        self._work, self._empty, self._can_sum = work, empty, can_sum
        # For each tensor: its position, its item size, and the items from its first to its last.
        self.extents = [(i, v.itemsize, _extent(v)) for i, v in enumerate(values) if isinstance(v, Tensor)]
        self._copies: list[_Fix] = []
        self._sums: list[_Fix] = []
        self.inputs = [self._input(position, value) for position, value in enumerate(values)]
        self.outputs: list[Access] = []
        self.allocations: list[Allocation] = []
        for output in work.outputs:
            self._add_output(output)
        for _ in work.graph.outputs[len(work.outputs) :]:
            shape = bits.shape_for(work.frame)
            self.allocations.append(Allocation(shape, (1,) * len(shape), torch.uint8))
            self.outputs.append(Access(Kind.BITS))

    def readable(self, values: Sequence[Any]) -> Sequence[Any]:
        """The inputs, as `inputs` describes them."""
        for position, size, extent in self.extents:
            tensor = values[position]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + extent) * size:
                raise self._short_storage(position)
        return _fixed(list(values), self._copies) if self._copies else values

    @property
    def is_direct(self) -> bool:
        """Whether `readable` only checks its values, and `finished` does nothing."""
        return not self._copies and not self._sums

    def finished(self, outputs: list[Tensor]) -> list[Tensor]:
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
        dense = partial(self._empty, shape, frame.dense_strides(shape), dtype)
        self._copies.append((position, lambda tensor: dense().copy_(tensor)))
        return access

    def _add_output(self, output: "Output") -> None:
        frame, dtype = self._work.frame, output.dtype
        shape, access = self._reachable(*output)
        if shape != output.shape or not self._can_sum(access, self.outputs):
            shape, dtype = frame.shape, self._work.compute
            access = Access(Kind.FULL, name_of(dtype))
            self._sums.append((len(self.outputs), partial(_sum, *output)))
        self.allocations.append(Allocation(shape, frame.dense_strides(shape), dtype))
        self.outputs.append(access)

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


def _sum(shape: Sequence[int], dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return portable.rounded(tensor.sum_to_size(shape), dtype)
