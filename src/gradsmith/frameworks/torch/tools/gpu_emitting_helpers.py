"""The helpers of a module emitted for Triton. gradsmith copies them as text, and never imports this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice  # noqa: F401

from gradsmith.frameworks.torch.portable import number, rounded
from gradsmith.frameworks.torch.tools.emitting_helpers import Operands, _FirstOrder
from gradsmith.kernels.gpu.grid import BLOCK, WARPS
from gradsmith.kernels.gpu.text import OPTIONS


def run(
    operands: Operands,
    forward: Any,
    backward: Callable[..., Any],
    saved: Sequence[int],
    results: int,
    bits: int,
) -> Any:
    """`backward` reads the operands at `saved`, and the `bits` conditions that the kernel `forward` packs."""
    launch = _Launcher(operands, results)
    return _WithKernels.apply(launch, forward, backward, saved, bits, *operands.values)  # type: ignore[no-untyped-call]


class _Launcher:
    """The launcher of one call's kernels. It holds no tensor, so backward can keep it at no cost."""

    def __init__(self, operands: Operands, results: int):
        self.results = results
        self.compute, self.result, self.device = operands.compute, operands.result, operands.device
        self.shapes = [value.shape for value in operands.values]
        self.dtypes = [value.dtype for value in operands.values]

    def forward(self, kernel: Any, tensors: Sequence[Tensor], bits: int) -> list[Tensor]:
        shape = torch.broadcast_shapes(*self.shapes)  # type: ignore[no-untyped-call]
        ys = [self._output(shape, self.result) for _ in range(self.results)]
        packed = [ys[0].new_empty(triton.cdiv(shape.numel(), 8), dtype=torch.uint8) for _ in range(bits)]
        self._start(kernel, shape, tensors, [*ys, *packed])
        return [*(rounded(y, self.result) for y in ys), *packed]

    def gradients(self, backward: Callable[..., Any], *tensors: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(backward(self._stage, *tensors), self.dtypes, strict=False)
        return tuple(
            rounded(found, dtype) if found is not None and dtype.is_floating_point else None
            for found, dtype in pairs
        )

    def _stage(
        self, kernel: Any, tensors: list[Tensor], bits: list[Tensor], likes: list[Sequence[int]], rounds: bool
    ) -> list[Tensor]:
        """Each output, summed to the shape of the operands at its `like`. `rounds` allows their dtype too."""
        shape = tensors[0].shape
        shapes = [torch.broadcast_shapes(*(self.shapes[i] for i in like)) for like in likes]  # type: ignore[no-untyped-call]
        terms = [
            self._output(shape, self.dtypes[like[0]] if rounds and summed == shape else self.compute)
            for like, summed in zip(likes, shapes, strict=True)
        ]
        self._start(kernel, shape, tensors, [*(packed.contiguous() for packed in bits), *terms])
        return [term.sum_to_size(summed) for term, summed in zip(terms, shapes, strict=True)]

    def _output(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # From float64, a store could round twice.
        is_direct = dtype.is_floating_point and self.compute == torch.float32
        return torch.empty(shape, dtype=dtype if is_direct else self.compute, device=self.device)

    def _start(self, kernel: Any, shape: torch.Size, tensors: Sequence[Tensor], others: list[Tensor]) -> None:
        size = shape.numel()
        arguments = [part for tensor in tensors for part in self._readable(tensor, shape)]
        if size:
            compute = tl.float64 if self.compute == torch.float64 else tl.float32
            with torch.cuda.device_of(others[-1]):  # type: ignore[no-untyped-call]
                kernel[(triton.cdiv(size, BLOCK),)](
                    *arguments, *others, size, compute, num_warps=WARPS, **OPTIONS
                )

    def _readable(self, tensor: Tensor, shape: torch.Size) -> tuple[Tensor, int]:
        """The tensor as a kernel reads it, and the step from one of its elements to the next."""
        if tensor.device != self.device and not tensor.dim():
            tensor = number(float(tensor.item()), self.compute, self.device)
        if tensor.device != self.device:
            raise ValueError(f"Expected all tensors on {self.device}, and got one on {tensor.device}.")
        tensor = tensor.resolve_neg()
        return (tensor, 0) if tensor.numel() == 1 else (tensor.expand(shape).contiguous(), 1)


class _WithKernels(torch.autograd.Function):
    """The Function that runs one kernel forward, and the stages' kernels backward."""

    @staticmethod
    def forward(
        ctx: Any, launch: _Launcher, forward: Any, backward: Any, saved: Any, bits: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = launch.forward(forward, tensors, bits)
        ctx.gradients, ctx.count = partial(launch.gradients, backward), len(tensors)
        ctx.save_for_backward(*(tensors[position] for position in saved), *outputs[launch.results :])
        ctx.set_materialize_grads(launch.results == 1)
        return tuple(outputs[: launch.results])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        is_used = any(dy is not None for dy in dys)
        found = _FirstOrder.apply(ctx.gradients, *dys, *ctx.saved_tensors) if is_used else ()  # type: ignore[no-untyped-call]
        return (*[None] * 5, *found, *[None] * (ctx.count - len(found)))
