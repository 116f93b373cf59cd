"""The hooks that `gs.watch` sets in MindSpore, and its view of the autograd graph."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import mindspore as ms
from mindspore.graph.api import _pynative_executor as executor

from gradsmith.adapters.watching import LEAF, Edge, Listener, around
from gradsmith.frameworks.mindspore.tools import models

# A parameter that `ms.grad` was asked about gets zeros if backward does not reach it.
ZEROS_FOR_UNUSED = True


def grad_enabled() -> bool:
    return bool(executor.requires_grad())


@contextmanager
def listening(cells: Mapping[str, Any], listener: Listener) -> Iterator[None]:
    with models.recovering(), ExitStack() as stack:
        for name, cell in cells.items():
            stack.enter_context(models.intercepted(cell, around(name, listener)))
        yield


def is_transformed() -> bool:
    return False


def explain(error: BaseException) -> None:
    return None


def is_full_pass() -> bool:
    """`ms.grad` computes only the gradients that it is asked for."""
    return False


def after_pass(callback: Callable[[], None]) -> None:
    executor.queue_backward_final_callback(callback)


def on_gradient(parameter: Any, callback: Callable[[Hashable, Any], None]) -> Any:
    def hook(gradient: Any) -> Any:
        node = parameter._grad_node
        callback(node and key_of(node, 0), gradient)
        return gradient

    return parameter.register_hook(hook)


def scale_of(scaler: Any) -> float | None:
    return float(scaler.scale_value.asnumpy()) if hasattr(scaler, "scale_value") else None


def add(left: Any, right: Any) -> Any:
    with ms._no_grad():
        return left + right


def version_of(tensor: Any) -> int:
    return int(tensor._version)


def alias(tensor: Any) -> Any:
    return tensor.view(tensor.shape)


def next_serial() -> int:
    """Nodes are numbered in the order in which they are made, and only a new one tells the count."""
    probe = ms.Tensor([0.0], ms.float32)
    probe.requires_grad_(True)
    node = probe.view((1,))._grad_node
    return 0 if node is None else serial_of(node) + 1


def serial_of(node: Any) -> int:
    # MindSpore 2.10 shows the number only here: <Tanh, seq=2>.
    return int(repr(node).rpartition("=")[2][:-1])


def key_of(node: Any, slot: int) -> Hashable:
    """Tells edges apart without keeping the graph alive."""
    serial = serial_of(node)
    if serial != LEAF:
        return serial, slot
    # In MindSpore 2.10 a node never equals itself, and leaves share names. Its table of hooks is unique.
    handle = node.register_prehook(lambda gradients: None)
    handle.remove()
    return id(handle.hook_dict_ref())


def edge_of(tensor: Any) -> Edge | None:
    node = tensor._grad_node
    if node is None or not tensor._requires_grad or not tensor.is_floating_point():
        return None
    slot = tensor._output_index
    return Edge(None if node.is_leaf() else node, slot, key_of(node, slot))


def base_of(tensor: Any) -> None:
    return None


def storage_of(tensor: Any) -> tuple[Hashable, int] | None:
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        return None


def saving(
    packed: Callable[[Any], Callable[[], str]], cell: Any, nested: bool
) -> AbstractContextManager[Any] | None:
    """Calls `packed` with whatever is kept for backward, and what that returns at each unpacking."""
    # Only the innermost pair of hooks runs, and MindSpore does not hand out the user's for ours to call.
    if cell._saved_tensors_pack_hook is not None or cell._recompute_cell is not None:
        return None
    if executor.is_saved_tensor_hook_active():
        return ExitStack() if nested else None

    def unpack(saved: Any) -> Any:
        saved[1]()
        return saved[0]

    hooks: AbstractContextManager[Any] = ms.saved_tensors_hooks(lambda kept: (kept, packed(kept)), unpack)
    return hooks
