"""The memory that kernels read and write: how a tensor is laid out, and whether it is all there."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.fused import bits
from gradsmith.frameworks.torch.tensors import DTYPES, name_of
from gradsmith.runtime.operands import bits_of
from gradsmith.runtime.route import BITS, NUMBER, Pass, Spec


class Allocation(NamedTuple):
    """The arguments that make an uninitialised tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def on(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Footprint(NamedTuple):
    """How much storage a tensor needs past its offset: the items from its first to its last."""

    item_size: int
    items: int
    label: str

    @staticmethod
    def of(spec: Spec, label: str) -> "Footprint":
        if spec.dtype == BITS:
            return Footprint(1, spec.bytes, label)
        steps = zip(spec.shape, spec.strides or (), strict=False)
        items = (
            1 + sum((size - 1) * stride for size, stride in steps) if spec.strides else math.prod(spec.shape)
        )
        return Footprint(bits_of(spec.dtype) // 8, items, label)

    def check(self, tensor: Tensor) -> None:
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + self.items) * self.item_size:
            raise GradsmithError(
                f"{self.label} is larger than its storage, which has been resized or freed.\n"
                f"Restore the storage before the op or its backward runs."
            )


def spec_of(value: Any) -> Spec:
    return (
        Spec(tuple(value.shape), name_of(value.dtype), value.stride())
        if isinstance(value, Tensor)
        else Spec()
    )


def footprints(work: Pass) -> dict[int, Footprint]:
    """The storage that each tensor needs, by its position among the inputs."""
    return {
        i: Footprint.of(spec, work.label(i)) for i, spec in enumerate(work.inputs) if spec.dtype != NUMBER
    }


def allocations(work: Pass) -> list[Allocation]:
    """The allocation for each output of a pass that has been fitted to a kernel."""
    packed = bits.shape_for(work.frame)
    return [
        Allocation(packed, (1,) * len(packed), torch.uint8)
        if dtype == BITS
        else Allocation(shape, strides or (), DTYPES[dtype])
        for shape, dtype, strides in work.outputs
    ]
