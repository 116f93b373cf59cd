"""How the tools for whole models read a `mindspore.nn.Cell`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mindspore as ms
from mindspore import nn
from mindspore.graph.api import _pynative_executor as executor
from numpy.typing import NDArray

from gradsmith.adapters.models import Around, Member, wrapped
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore.tensors import name_of

MODEL = nn.Cell
TENSOR = ms.Tensor


def check(model: Any, user: str) -> None:
    if ms.get_context("mode") == ms.GRAPH_MODE:
        raise GradsmithError(
            f"{user} cannot see a Cell's calls in graph mode, where they run outside Python.\n"
            f"Call `mindspore.set_context(mode=mindspore.PYNATIVE_MODE)` first."
        )


def children(cell: Any) -> dict[str, Any]:
    """Unlike `name_cells`, this gives a shared child under each of its names."""
    return {name: child for name, child in cell._cells.items() if child is not None}


def members(cell: Any) -> Iterator[Member]:
    for name, parameter in cell._params.items():
        if parameter is not None:
            yield Member(name, parameter, True, bool(parameter.requires_grad))
    for name, buffer in cell._buffers.items():
        if buffer is not None:
            yield Member(name, buffer, False, False, name not in cell._non_persistent_buffers_set)


def is_training(cell: Any) -> bool:
    return bool(cell.training)


def is_ready(tensor: Any) -> bool:
    return True


def dtype_of(tensor: Any) -> str:
    return name_of(tensor.dtype)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape)


def to_numpy(tensor: Any) -> NDArray[Any]:
    """The values, which may share the tensor's memory. Narrow floats are widened."""
    if tensor.dtype in (ms.float16, ms.bfloat16):
        with ms._no_grad():
            tensor = tensor.astype(ms.float32)
    values: NDArray[Any] = tensor.asnumpy()
    return values


def snapshot(tensor: Any) -> Any:
    return ms.Tensor(to_numpy(tensor).copy(), tensor.dtype)


def backward_pass() -> int | None:
    """Which backward pass is running, if any."""
    number: int = executor.get_current_autodiff_engine_id()
    return None if number < 0 else number


def compiled(cell: Any) -> str | None:
    """What it means for a tool that this Cell is compiled, if it is."""
    if hasattr(cell.construct, "__wrapped_by_jit__"):
        return "This Cell is under `ms.jit`, so it counts as one call, with nothing seen inside."
    return None


def eagerly() -> AbstractContextManager[Any]:
    """MindSpore has no switch for this: what `ms.jit` has compiled stays compiled, and unseen."""
    return nullcontext()


@contextmanager
def recovering() -> Iterator[None]:
    """After an exception inside `ms.grad`, MindSpore 2.10 takes every later gradient for a nested one."""
    was_differentiating = executor.grad_flag()
    try:
        yield
    finally:
        if executor.grad_flag() and not was_differentiating:
            executor.clear_res()
            executor.set_grad_flag(False)


@contextmanager
def intercepted(cell: Any, around: Around) -> Iterator[None]:
    """Forward hooks would not do in MindSpore 2.10: a Cell with `bprop` drops them, and `ms.jit` parses them.

    Any hook at all makes a Cell run through `_run_construct`, which compiled code never calls.
    """
    handle = cell.register_forward_pre_hook(_nothing)
    try:
        with wrapped(cell, "_run_construct", around):
            yield
    finally:
        handle.remove()


def _nothing(cell: Any, args: Any) -> Any:
    return None
