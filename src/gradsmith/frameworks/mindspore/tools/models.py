"""The part that MindSpore's adapters have in common: conversions, seeding and reading a Cell."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore._c_expression import MSContext, ms_ctx_param
from mindspore.graph.api import _pynative_executor as executor

from gradsmith import adapters
from gradsmith.adapters.models import Around, Array, Member, members_in, wrap
from gradsmith.adapters.undo import Undo, uninterrupted
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore.tensors import name_of


class Interceptor(adapters.Interceptor):
    """MindSpore's tensors and Cells, as every tool reads them. What `ms.jit` has compiled stays unseen."""

    tensor_type = ms.Tensor

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        if dtype == "bfloat16":
            tensor = ms.Tensor(np.array(array, np.float32)).astype(ms.bfloat16)
        else:
            tensor = ms.Tensor(np.array(array, dtype))
        if isinstance(like, ms.Parameter):
            return ms.Parameter(tensor, name=f"{like.name}-{id(like)}", requires_grad=like.requires_grad)
        return tensor

    def seed(self, seed: int) -> None:
        ms.manual_seed(seed)

    def keep_generator(self, undo: Undo) -> None:
        undo.callback(ms.set_rng_state, ms.get_rng_state().copy())

    def is_module(self, value: object) -> bool:
        return isinstance(value, nn.Cell)

    def require_visible(self, model: Any, tool: str) -> None:
        if ms.get_context("mode") == ms.GRAPH_MODE:
            raise GradsmithError(
                f"{tool} cannot see a Cell's calls in graph mode, where they run outside Python.\n"
                f"Call `mindspore.set_context(mode=mindspore.PYNATIVE_MODE)` first."
            )

    def children(self, cell: Any) -> dict[str, Any]:
        return {name: child for name, child in cell._cells.items() if child is not None}

    def members(self, cell: Any) -> Iterator[Member]:
        return members_in(cell._params, cell._buffers, cell._non_persistent_buffers_set)

    def dtype_of(self, tensor: Any) -> str:
        return name_of(tensor.dtype)

    def to_numpy(self, tensor: Any) -> Array:
        if tensor.dtype in (ms.float16, ms.bfloat16):
            with ms._no_grad():
                tensor = tensor.astype(ms.float32)
        values: Array = tensor.asnumpy()
        return values

    def backward_pass(self) -> int | None:
        number: int = executor.get_current_autodiff_engine_id()
        return None if number < 0 else number

    def intercept(self, cell: Any, around: Around, undo: Undo) -> None:
        # Forward hooks would not do in MindSpore 2.10: a Cell with `bprop` drops them, and `ms.jit` parses
        # them. Any hook at all makes a Cell run through `_run_construct`, which compiled code never calls.
        with uninterrupted():
            undo.callback(cell.register_forward_pre_hook(_nothing).remove)
        wrap(cell, "_run_construct", around, undo)


def run_one_at_a_time(undo: Undo) -> None:
    """Makes each kernel finish before the next one is queued.

    When a queued kernel raises, as BatchNorm's second derivative does, MindSpore 2.10 runs the next on the
    missing result, and may crash. `runtime.launch_blocking` would do too, but cannot be undone.
    """
    context, setting = MSContext.get_instance(), ms_ctx_param.pynative_synchronize
    undo.callback(context.set_param, setting, context.get_param(setting))
    context.set_param(setting, True)
    # Operators are also prepared on a thread of their own. On few cores, waiting for it takes milliseconds.
    if not executor.disable_frontend_and_bprop_pipeline():
        undo.callback(executor.enable_frontend_and_bprop_pipeline)


@contextmanager
def recovering() -> Iterator[None]:
    """A block that cleans up after an exception inside `ms.grad`.

    Otherwise MindSpore 2.10 takes every later gradient for a nested one.
    """
    was_differentiating = executor.grad_flag()
    try:
        yield
    finally:
        if executor.grad_flag() and not was_differentiating:
            executor.clear_res()
            executor.set_grad_flag(False)


def _nothing(cell: Any, args: Any) -> Any:
    return None
