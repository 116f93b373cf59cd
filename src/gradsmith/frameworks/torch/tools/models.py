"""How the tools for whole models read a `torch.nn.Module`."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradsmith.adapters.models import Around, Member, overridden, wrapped
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import private
from gradsmith.frameworks.torch.tensors import name_of

MODEL = nn.Module
TENSOR = Tensor


def check(model: nn.Module, user: str) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise GradsmithError(
            f"{user} cannot see inside a scripted or traced model, which runs outside Python.\n"
            f"Pass the module that `torch.jit.script` or `torch.jit.trace` was given."
        )


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this gives a shared child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def members(module: nn.Module) -> Iterator[Member]:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield Member(name, parameter, True, parameter.requires_grad)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield Member(name, buffer, False, False, name not in module._non_persistent_buffers_set)


def is_training(module: nn.Module) -> bool:
    return module.training


def is_ready(tensor: Tensor) -> bool:
    """False for a lazy module's tensor, which has no shape until the first call."""
    return not nn.parameter.is_lazy(tensor)


def dtype_of(tensor: Tensor) -> str:
    return name_of(tensor.dtype)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple((_dense(tensor) if tensor.is_nested else tensor).shape)


def to_numpy(tensor: Tensor) -> NDArray[Any] | None:
    """The values, which may share the tensor's memory, or None if it has none. Narrow floats are widened."""
    if private.is_batched_gradient(tensor):
        return None
    tensor = _dense(tensor.detach()).resolve_conj().resolve_neg()
    if tensor.is_meta:
        return None
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    try:
        if not tensor.numel() or tensor._is_zerotensor():
            return np.zeros(tensor.shape, dtype_of(tensor))
        if not tensor.data_ptr():
            return None
        # `.numpy()` would forbid resizing the tensor from then on, and NumPy 1.23 has no bool in DLPack.
        if tensor.dtype == torch.bool:
            return np.from_dlpack(tensor.cpu().view(torch.uint8)).view(bool)
        return np.from_dlpack(tensor.cpu())
    except (RuntimeError, BufferError):
        # Batched and fake tensors have no storage.
        return None


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if hasattr(tensor, "to_local"):
        # A DTensor: each rank reads its own shard.
        shard: Tensor = tensor.to_local()
        return shard
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def backward_pass() -> int | None:
    """Which backward pass is running, if any."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def compiled(module: nn.Module) -> str | None:
    """What it means for a tool that this module is compiled, if it is."""
    if isinstance(module, torch.jit.ScriptModule):
        return "This module is scripted, so it counts as one call, with nothing seen inside."
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
        return "This module is compiled, and ran without compilation here. Rounding and noise may differ."
    return None


def eagerly() -> AbstractContextManager[Any]:
    """Makes compiled code run as Python, where calls can be seen."""
    # The import takes seconds, and without it nothing has been compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def intercepted(module: nn.Module, around: Around) -> Iterator[None]:
    """Unlike a hook, `around` may skip the call, and the module cannot tell that it is there."""
    with overridden(vars(module), "_compiled_call_impl", None), wrapped(module, "_call_impl", around):
        yield
