"""DTensors. torch works out the placement of each operator, and this file covers what that leaves open.

It knows a DTensor by its `placements`, because importing the class takes a second.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _is_distributed(value: Any) -> bool:
    return type(value) is not Tensor and hasattr(value, "placements")


def summed(value: Any) -> Any:
    """Partial sums as their total. An op is not linear, so it must never see the parts."""
    if not _is_distributed(value) or not any(one.is_partial() for one in value.placements):
        return value
    from torch.distributed.tensor import Replicate

    return value.redistribute(placements=[Replicate() if p.is_partial() else p for p in value.placements])


def spread(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """A result that leaves some inputs unread, such as a constant, placed as if it had read them."""
    for tensor in filter(_is_distributed, inputs):
        if not _is_distributed(result) or torch.broadcast_shapes(result.shape, tensor.shape) != result.shape:  # type: ignore[no-untyped-call]
            result = torch.where(torch.ones_like(tensor, dtype=torch.bool), result, 0)
    return result


def replicated(result: Tensor, inputs: Sequence[Any]) -> Tensor:
    """A plain result as a DTensor, if any input is one. torch mixes the two only if the plain one is 0-d."""
    like: Any = next(filter(_is_distributed, inputs), None)
    if like is None or _is_distributed(result):
        return result
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(result, like.device_mesh)


def placed_like(tensor: Any, whole: Tensor) -> Tensor:
    """`whole`, which every rank has, ready to be copied into `tensor`."""
    if not _is_distributed(tensor) or not whole.dim():
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
