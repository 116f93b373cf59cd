"""What torch's tensors tell the runtime: dtypes by name, shapes and devices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsmith.language.state import FLOAT_DTYPES

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in FLOAT_DTYPES}
# torch 2.16 began to remove TorchScript, and a later release may lack these too.
_jit = getattr(torch, "jit", None)
is_jit_tracing: Callable[[], bool] = getattr(_jit, "is_tracing", lambda: False)
SCRIPTED: Any = getattr(_jit, "ScriptModule", ())


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def wanted(values: Sequence[Any]) -> list[int]:
    """The positions of the values that autograd will ask a gradient for."""
    return [i for i, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad]


def has_device(value: Any) -> bool:
    """As in torch's own operators, a 0-d tensor on the CPU goes with any device, like a number."""
    return isinstance(value, Tensor) and (value.dim() > 0 or not value.is_cpu)


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Sizes may be symbolic. Raises a ValueError if the shapes do not broadcast."""
    with_axes = [shape for shape in shapes if len(shape)]
    if len(with_axes) < 2:
        return tuple(with_axes[0]) if with_axes else ()
    if not is_dynamo_compiling() and all(type(size) is int for shape in with_axes for size in shape):
        # torch's is ten times slower, and its first call imports SymPy.
        return np.broadcast_shapes(*with_axes)
    try:
        return tuple(torch.broadcast_shapes(*with_axes))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise ValueError(str(error)) from error
