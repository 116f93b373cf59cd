"""Conditions at one bit an element, in torch's own operators. The kernels read and write the same bytes."""

import sys

import torch
from torch import Tensor

from gradsmith.kernels.layout import Frame

# Times eight bytes of 0 or 1, this gathers them into the top byte.
_GATHER = 0x0102040810204080 if sys.byteorder == "little" else 0x8040201008040201 - 2**64


def shape_for(frame: Frame) -> tuple[int, ...]:
    """The shape of the tensor that holds the bits.

    They lie in the order of the result's memory, and the rank tells which order that was.
    Checkpointing may recompute them from an input in another layout, and that must not pass unseen.
    """
    rising = sorted(frame.order)
    channels_last = [*(axis for axis in rising if axis != 1), 1]
    rank = 1 if list(frame.order) == rising else 2 if list(frame.order) == channels_last else 3
    return (-(-frame.size // 8), *[1] * (rank - 1))


def _axes(frame: Frame) -> list[int]:
    return [*(axis for axis in range(len(frame.shape)) if axis not in frame.order), *frame.order]


def pack(condition: Tensor, frame: Frame) -> Tensor:
    shape, axes = shape_for(frame), _axes(frame)
    padded = condition.new_zeros(8 * shape[0])
    ordered = condition.expand(frame.shape).permute(axes)
    padded[: frame.size].view(ordered.shape).copy_(ordered)
    return ((padded.view(torch.int64) * _GATHER) >> 56).to(torch.uint8).view(shape)


def unpack(packed: Tensor, frame: Frame, device: torch.device) -> Tensor:
    axes = _axes(frame)
    places = 1 << torch.arange(8, dtype=torch.uint8, device=device)
    flat = (packed.to(device, torch.uint8).reshape(-1, 1) & places).bool().view(-1)[: frame.size]
    return flat.view([frame.shape[axis] for axis in axes]).permute(
        [axes.index(axis) for axis in range(len(axes))]
    )
