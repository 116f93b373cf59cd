"""Checks a call's operands, and draws its noise."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import distributed
from gradsmith.language.kinds import framework_of
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime import operands
from gradsmith.runtime.dispatch import load

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in FLOAT_DTYPES}
_SYMBOLIC = (torch.SymFloat, torch.SymInt)
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


class Call(NamedTuple):
    program: Program
    values: tuple[Any, ...]  # tensors and floats
    dtypes: operands.Dtypes
    device: torch.device

    @property
    def compute(self) -> torch.dtype:
        return DTYPES[self.dtypes.compute]

    @property
    def result(self) -> torch.dtype:
        return DTYPES[self.dtypes.result]

    def gradient_dtype(self, value: Any) -> torch.dtype:
        return DTYPES[self.dtypes.of_gradient(name_of(value.dtype) if isinstance(value, Tensor) else None)]

    def wanted(self) -> list[int]:
        """The positions of the inputs that autograd will ask a gradient for."""
        return [i for i, value in enumerate(self.values) if isinstance(value, Tensor) and value.requires_grad]

    def with_noise(self, draw: Callable[..., Tensor] | None = None) -> "Call":
        values = list(self.values)
        for like in self.program.noise:
            tensors = [values[position].detach() for position in like if isinstance(values[position], Tensor)]
            # In logical order, so that a seed gives the same draws in every layout.
            template = torch.broadcast_tensors(*tensors)[0] if tensors else torch.empty(())  # type: ignore[no-untyped-call]
            values.append(
                (draw or torch.rand_like)(
                    template, dtype=self.compute, device=self.device, memory_format=torch.contiguous_format
                )
            )
        return self._replace(values=tuple(values))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Raises a ValueError or a RuntimeError if the shapes do not broadcast."""
    with_axes = [shape for shape in shapes if len(shape)]
    if len(with_axes) < 2:
        return tuple(with_axes[0]) if with_axes else ()
    if not is_dynamo_compiling() and all(type(size) is int for shape in with_axes for size in shape):
        # torch's is ten times slower, and its first call imports SymPy.
        return np.broadcast_shapes(*with_axes)
    return tuple(torch.broadcast_shapes(*with_axes))  # type: ignore[no-untyped-call]


def checked(program: Program, given: Sequence[Any]) -> Call:
    values = tuple(
        distributed.summed(value)
        if isinstance(value, (Tensor, *_SYMBOLIC))
        else operands.number(program, position, value, "torch")
        for position, value in enumerate(map(_unwrapped, given))
    )
    tensors = {position: value for position, value in enumerate(values) if isinstance(value, Tensor)}
    for position, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            kind, fix = (
                ("nested", "to_padded_tensor") if tensor.is_nested else ("sparse or blocked", "to_dense")
            )
            raise GradsmithError(
                f"{operands.describe(program, position)} is a {kind} tensor ({tensor.layout}), and ops need "
                f"dense ones.\nConvert it with `.{fix}()`."
            )
        if position >= program.arity and tensor.requires_grad:
            raise operands.option_needs_gradient(program, position)
    dtypes = operands.dtypes(program, [name_of(v.dtype) if isinstance(v, Tensor) else None for v in values])
    if not is_jit_tracing():
        try:
            broadcast([shape_of(value) for value in values])
        except (ValueError, RuntimeError):
            raise operands.not_broadcastable(program, [shape_of(value) for value in values]) from None
    return Call(program, values, dtypes, _device(program, tensors))


def _unwrapped(value: Any) -> Any:
    """On Keras's torch backend, a layer's weight is a variable that holds a tensor."""
    if isinstance(value, (Tensor, float)) or framework_of(type(value)) != "keras":
        return value
    return load("keras", "layer").as_operand(value)


def _device(program: Program, tensors: dict[int, Tensor]) -> torch.device:
    # As in torch's own operators, a 0-d tensor on the CPU goes with any device.
    devices = {i: tensor.device for i, tensor in tensors.items() if tensor.dim() or not tensor.is_cpu}
    if len(set(devices.values())) > 1:
        listed = ", ".join(f"`{program.label(position)}` on {device}" for position, device in devices.items())
        raise GradsmithError(f"`{program.name}` got tensors on several devices: {listed}.\nMove them to one.")
    return next(iter(devices.values()), torch.device("cpu"))
