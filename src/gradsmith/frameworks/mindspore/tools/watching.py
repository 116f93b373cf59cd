"""The hooks that `gs.watch` sets in MindSpore, and its view of the autograd graph."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any, final

import mindspore as ms
from mindspore.graph.api import _pynative_executor as executor

from gradsmith import adapters
from gradsmith.adapters.undo import Undo, uninterrupted
from gradsmith.adapters.watching import LEAF, Edge, Listener, Packed, around
from gradsmith.frameworks.mindspore.tools import models


@final
class Watcher(models.Interceptor, adapters.Watcher):
    """MindSpore's `Watcher`. No pass is full, since `ms.grad` computes only what it is asked for."""

    zeros_for_unused = True

    def grad_enabled(self) -> bool:
        return bool(executor.requires_grad())

    def listen(self, cells: Mapping[str, Any], listener: Listener, undo: Undo) -> None:
        undo.enter_context(models.recovering())
        # Once a backward pass has raised, MindSpore 2.10 cannot remove parameters' hooks. So Ctrl-C waits for
        # the end of the pass, as it does where no hook runs Python.
        undo.override(vars(executor), "grad", uninterrupted()(executor.grad))
        for name, cell in cells.items():
            self.intercept(cell, around(name, listener), undo)

    def compiled(self, cell: Any) -> str | None:
        if hasattr(cell.construct, "__wrapped_by_jit__"):
            return "This Cell is under `ms.jit`, so it counts as one call, with nothing seen inside."
        return None

    def after_pass(self, callback: Callable[[], None]) -> None:
        executor.queue_backward_final_callback(callback)

    def on_gradient(self, parameter: Any, callback: Callable[[Hashable, Any], None]) -> Any:
        def hook(gradient: Any) -> Any:
            node = parameter._grad_node
            callback(node and self.key_of(node, 0), gradient)
            return gradient

        return parameter.register_hook(hook)

    def hook_node(self, node: Any, hook: Callable[..., None], *, before: bool) -> Any:
        # MindSpore 2.10 calls Python from C++ for this, and segfaults if Ctrl-C makes that call raise.
        with uninterrupted():
            return super().hook_node(node, hook, before=before)

    def scale_of(self, scaler: Any) -> float | None:
        return float(scaler.scale_value.asnumpy()) if hasattr(scaler, "scale_value") else None

    def add(self, left: Any, right: Any) -> Any:
        with ms._no_grad():
            return left + right

    def version_of(self, tensor: Any) -> int:
        return int(tensor._version)

    def alias(self, tensor: Any) -> Any:
        return tensor.view(tensor.shape)

    def next_serial(self) -> int:
        """Makes a node, since MindSpore shows the count in no other way."""
        probe = ms.Tensor([0.0], ms.float32)
        probe.requires_grad_(True)
        node = probe.view((1,))._grad_node
        return 0 if node is None else self.serial_of(node) + 1

    def serial_of(self, node: Any) -> int:
        # MindSpore 2.10 shows the number only here: <Tanh, seq=2>.
        return int(repr(node).rpartition("=")[2][:-1])

    def key_of(self, node: Any, slot: int) -> Hashable:
        serial = self.serial_of(node)
        if serial != LEAF:
            return serial, slot
        # In MindSpore 2.10 a node never equals itself, and leaves share names. Its table of hooks is unique.
        handle = self.hook_node(node, lambda gradients: None, before=True)
        handle.remove()
        return id(handle.hook_dict_ref())

    def edge_of(self, tensor: Any) -> Edge | None:
        node = tensor._grad_node
        if node is None or not tensor._requires_grad or not tensor.is_floating_point():
            return None
        slot = tensor._output_index
        return Edge(None if node.is_leaf() else node, slot, self.key_of(node, slot))

    def storage_of(self, tensor: Any) -> tuple[Hashable, int] | None:
        try:
            storage = tensor.untyped_storage()
            return storage.data_ptr(), storage.nbytes()
        except RuntimeError:
            return None

    def saving(self, packed: Packed, cell: Any, nested: bool) -> Any:
        # Only the innermost pair of hooks runs, and MindSpore does not hand out the user's for ours to call.
        if cell._saved_tensors_pack_hook is not None or cell._recompute_cell is not None:
            return None
        if executor.is_saved_tensor_hook_active():
            return nullcontext() if nested else None

        def unpack(saved: Any) -> Any:
            saved[1]()
            return saved[0]

        return ms.saved_tensors_hooks(lambda kept: (kept, packed(kept)), unpack)
