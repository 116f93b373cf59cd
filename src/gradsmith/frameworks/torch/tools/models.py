"""The part that torch's adapters have in common: conversions, seeding and reading a Module."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradsmith import adapters
from gradsmith.adapters.models import Around, Array, Member, members_in, wrap
from gradsmith.adapters.undo import Undo, uninterrupted
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import private, private_tools
from gradsmith.frameworks.torch.tensors import SCRIPTED, name_of

private_tools.for_models()


class Interceptor(adapters.Interceptor):
    """torch's tensors and Modules, as every tool reads them."""

    tensor_type = Tensor

    def tensor(self, array: Array, dtype: str, like: Tensor | None = None) -> Tensor:
        device = None if like is None else like.device
        tensor = torch.from_numpy(np.array(array, order="C")).to(device, getattr(torch, dtype))
        return nn.Parameter(tensor, requires_grad=False) if isinstance(like, nn.Parameter) else tensor

    def seed(self, seed: int) -> None:
        # `torch.manual_seed` would also seed devices that are not in use, and takes 100 times as long.
        torch.default_generator.manual_seed(seed)
        for module in dict.fromkeys(module for module, _ in accelerators()):
            getattr(module, "manual_seed_all", module.manual_seed)(seed)

    def keep_generator(self, undo: Undo) -> None:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for module, index in accelerators():
            undo.callback(module.set_rng_state, module.get_rng_state(index), index)

    def is_module(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def require_visible(self, model: nn.Module, tool: str) -> None:
        if isinstance(model, SCRIPTED):
            raise GradsmithError(
                f"{tool} cannot see inside a scripted or traced model, which runs outside Python.\n"
                f"Pass the module that `torch.jit.script` or `torch.jit.trace` was given."
            )

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        return {name: child for name, child in module._modules.items() if child is not None}

    def members(self, module: nn.Module) -> Iterator[Member]:
        return members_in(module._parameters, module._buffers, module._non_persistent_buffers_set)

    def is_ready(self, tensor: Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor)

    def dtype_of(self, tensor: Tensor) -> str:
        return name_of(tensor.dtype)

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple((_dense(tensor) if tensor.is_nested else tensor).shape)

    def to_numpy(self, tensor: Tensor) -> Array | None:
        if private.is_batched_gradient(tensor):
            return None
        try:
            tensor = _dense(tensor.detach()).resolve_conj().resolve_neg()
            if tensor.is_meta:
                return None
            if tensor.is_floating_point() and tensor.element_size() < 4:
                tensor = tensor.float()
            if not tensor.numel() or tensor._is_zerotensor():
                return np.zeros(tensor.shape, self.dtype_of(tensor))
            if not tensor.data_ptr():
                return None
            # `.numpy()` would forbid resizing the tensor from then on, and NumPy 1.23 has no bool in DLPack.
            if tensor.dtype == torch.bool:
                return np.from_dlpack(tensor.cpu().view(torch.uint8)).view(bool)
            return np.from_dlpack(tensor.cpu())
        except (RuntimeError, BufferError, TypeError):
            # Batched and fake tensors have no storage, and packed dtypes no conversion.
            return None

    def snapshot(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def backward_pass(self) -> int | None:
        number: int = torch._C._current_graph_task_id()
        return None if number < 0 else number

    def run_eagerly(self, undo: Undo) -> None:
        # The import takes seconds, and without it nothing has been compiled.
        if "torch._dynamo" in sys.modules:
            with uninterrupted():
                undo.enter_context(torch.compiler.set_stance("force_eager"))

    def intercept(self, module: nn.Module, around: Around, undo: Undo) -> None:
        undo.override(vars(module), "_compiled_call_impl", None)
        wrap(module, "_call_impl", around, undo)


def accelerators() -> list[tuple[Any, int]]:
    """The module, such as `torch.cuda` or `torch.mps`, and the index of each device that may be in use."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return []
    module = torch.get_device_module(device)
    # Reading a generator would start a device that nobody has used. MPS has no such start.
    is_in_use = getattr(module, "is_initialized", module.is_available)()
    return [(module, index) for index in range(module.device_count() if is_in_use else 0)]


def keep_freeing_shallow(node: Any) -> None:
    """Keeps a deep graph from overflowing the stack when it is freed. Call it on each node that you touch.

    torch 2.13 frees nodes in a loop, but by recursion once Python has seen them. Python itself puts off the
    freeing of deeply nested tuples, so one node in four gets a tuple that is the last to hold its sources.
    Steps of the golden ratio pick them, since those keep in step with no loop of a model.
    """
    if node._sequence_nr() * 0.6180339887498949 % 1 < 0.25 and (sources := node.next_functions):
        node.metadata["gradsmith"] = sources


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
