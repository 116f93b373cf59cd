"""The hooks that `gs.watch` sets in torch, and its view of the autograd graph."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn, final

import torch
from torch import Tensor, nn

from gradsmith import adapters
from gradsmith.adapters.undo import Undo
from gradsmith.adapters.watching import LEAF, Edge, Listener, Packed, ViewBase, around, unchanged
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import private_tools
from gradsmith.frameworks.torch.tensors import SCRIPTED
from gradsmith.frameworks.torch.tools import models

private_tools.for_watch()
_autograd: Any = torch._C._autograd


@final
class Watcher(models.Interceptor, adapters.Watcher):
    """torch's `Watcher`, which uses forward hooks wherever they change nothing."""

    def listen(self, modules: Mapping[str, nn.Module], listener: Listener, undo: Undo) -> None:
        # Scripted modules refuse hooks. In torch 2.13, a hook anywhere inside a TransformerEncoderLayer turns
        # off its fused path, which changes the result's last bits.
        shy = {
            id(inner)
            for module in modules.values()
            if isinstance(module, (SCRIPTED, nn.TransformerEncoderLayer))
            for inner in module.modules()
        }
        self.run_eagerly(undo)
        for name, module in modules.items():
            if id(module) in shy:
                self.intercept(module, around(name, listener), undo)
                continue
            hook = _Hook(name, module, listener)
            undo.callback(module.register_forward_pre_hook(hook.enter, prepend=True, with_kwargs=True).remove)
            undo.callback(module.register_forward_hook(hook.leave, always_call=True).remove)

    def grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def compiled(self, module: nn.Module) -> str | None:
        if isinstance(module, SCRIPTED):
            return "This module is scripted, so it counts as one call, with nothing seen inside."
        if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
            return "This module is compiled, and ran without compilation here. Rounding and noise may differ."
        return None

    def is_transformed(self) -> bool:
        return bool(torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state())

    def better_error(self, error: Exception) -> GradsmithError | None:
        if isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error):
            return GradsmithError(
                "This model uses `torch.func`, which refuses the hooks that measure saved memory.\n"
                "Watch it with `memory=False`."
            )
        return None

    def is_full_pass(self) -> bool:
        return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]

    def after_pass(self, callback: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def on_gradient(self, parameter: Tensor, callback: Callable[[Hashable, Tensor | None], None]) -> Any:
        return parameter.register_post_accumulate_grad_hook(lambda leaf: callback(id(leaf), leaf.grad))  # type: ignore[no-untyped-call]

    def scale_of(self, scaler: Any) -> float | None:
        return float(scaler.get_scale()) if hasattr(scaler, "get_scale") else None

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        with torch.no_grad():
            return right + left if left.is_sparse else left + right

    def version_of(self, tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def alias(self, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor) if _is_dense(tensor) else tensor

    def next_serial(self) -> int:
        return int(_autograd._get_sequence_nr())

    def serial_of(self, node: Any) -> int:
        return int(node._sequence_nr())

    def key_of(self, node: Any, slot: int) -> Hashable:
        serial = node._sequence_nr()
        if serial == LEAF:
            return id(getattr(node, "variable", node))
        models.keep_freeing_shallow(node)
        if type(node).__name__ == "ToCopyBackward0" and _is_autocast():
            # Autocast shares one cast of a leaf among all its users, so the cast stands for the leaf.
            source: Any = node.next_functions[0][0]
            if hasattr(source, "variable"):
                return id(source.variable)
        return serial, slot

    def is_muting(self, node: Any) -> bool:
        # No hook packs a Python number, so reading one unpacks nothing.
        saved = getattr(node, "_raw_saved_other", None) if type(node).__name__ == "MulBackward0" else None
        # torch 2.9 cannot tell whether a hook has packed it, and unpacking could run a checkpoint again.
        if getattr(saved, "unpack_hook", True) is not None or node.next_functions[1][0] is not None:
            return False
        with suppress(RuntimeError):  # It has been freed, or modified.
            other = node._saved_other
            return other is not None and not getattr(other, "ndim", 0) and bool(other == 0)
        return False

    def edge_of(self, tensor: Tensor) -> Edge | None:
        if not tensor.requires_grad:
            return None
        node, dtype, device = tensor.grad_fn, tensor.dtype, tensor.device
        convert = (lambda gradient: gradient.to(device, dtype)) if _is_autocast() else unchanged
        key = id(tensor) if node is None else self.key_of(node, tensor.output_nr)
        return Edge(node, tensor.output_nr, key, convert)

    def base_of(self, tensor: Tensor) -> ViewBase | None:
        """The base of a view, such as a Linear's result: a change in place cuts the view's node out."""
        base = tensor._base
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype or not _is_dense(tensor):
            return None
        whole = base.shape, base.stride()
        part = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

        def cut(gradient: Tensor) -> Tensor:
            if self.storage_of(gradient) is None:
                # A batched gradient, which cannot be read anyway.
                return gradient
            gradient = gradient.detach()
            if gradient.stride() != whole[1] or gradient.storage_offset():
                gradient = gradient.new_empty_strided(*whole).copy_(gradient)
            return gradient.as_strided(*part)

        # This keeps the view's version counter, and none of its memory.
        counter, version = tensor.detach(), tensor._version
        counter.data = counter.new_empty(0)
        edge = Edge(base.grad_fn, base.output_nr, self.key_of(base.grad_fn, base.output_nr), cut)
        return ViewBase(edge, lambda: counter._version != version)

    def storage_of(self, tensor: Tensor) -> tuple[Hashable, int] | None:
        try:
            storage = tensor.untyped_storage()
            return (tensor.device, storage.data_ptr()), storage.nbytes()
        except (RuntimeError, NotImplementedError):
            return None

    def saving(
        self, packed: Packed, module: nn.Module, nested: bool
    ) -> AbstractContextManager[object] | None:
        if not _autograd._saved_tensors_hooks_is_enabled():
            return None
        # Only the innermost pair of hooks runs, so ours calls the user's.
        outer = _autograd._top_saved_tensors_default_hooks(False)
        if outer is not None and getattr(outer[0], "reports_to", None) == packed:
            return nullcontext()

        def pack(tensor: Tensor) -> Any:
            if outer is not None:
                kept = outer[0](tensor)
                return kept, packed(kept), None
            # A result would form a cycle with its node. A parameter stays, as its `.data` may be replaced.
            kept = tensor if tensor.requires_grad and tensor.grad_fn is None else tensor.detach()
            return kept, packed(kept), tensor._version

        def unpack(saved: Any) -> Any:
            kept, unpacked, version = saved
            owner = unpacked()
            if outer is not None:
                return outer[1](kept)
            if kept._version != version:
                # torch skips its own check under saved-tensor hooks.
                raise RuntimeError(
                    f"one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: [{kept.type()} {list(kept.shape)}], saved by `{owner}`, is at version "
                    f"{kept._version}; expected version {version} instead."
                )
            return kept

        pack.reports_to = packed  # type: ignore[attr-defined]
        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class _Hook:
    """The pair of forward hooks on one module."""

    def __init__(self, name: str, module: nn.Module | None, listener: Any):
        self._name, self._module, self._listener = name, module, listener

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and module is self._module:
            self._listener.enter(self._name, args, kwargs)

    def leave(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        if not torch.compiler.is_compiling() and module is self._module:
            return self._listener.leave(self._name, result)
        return None

    def __deepcopy__(self, memo: object) -> "_Hook":
        """A copy of the model, such as a moving average, is not watched."""
        return _Hook(self._name, None, None)

    def __reduce__(self) -> NoReturn:
        raise GradsmithError(
            "A model cannot be pickled with the hooks of `gs.watch` on it.\n"
            "Save its `state_dict()`, or copy and save it outside the `with` block."
        )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _is_autocast() -> bool:
    return bool(torch._C._is_any_autocast_enabled())
