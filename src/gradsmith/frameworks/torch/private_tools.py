"""The private APIs of torch that the tools use.

A tool has no slower way to do without one. So its adapter calls one of these functions on import, and the
tool refuses to start rather than crash halfway or miss a fault.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gradsmith.frameworks.torch.private import unsupported, working


def for_models() -> None:
    _require(
        "Reading a model",
        {
            "_C._current_graph_task_id": lambda get: get() == -1,
            "Tensor._is_zerotensor": lambda ask: ask(_leaf()) is False,
            "Tensor._version": lambda _: _leaf().clone().add_(1)._version == 1,
            "nn.Module._call_impl": _is_what_a_call_runs,
            "nn.Module._compiled_call_impl": lambda default: default is None,
        },
    )


def for_watch() -> None:
    _require(
        "`gs.watch`",
        {
            "_C._are_functorch_transforms_active": lambda ask: ask() is False,
            "_C._get_tracing_state": lambda get: get() is None,
            "_C._autograd._get_sequence_nr": _numbers_the_next_node,
            "_C._autograd._saved_tensors_hooks_is_enabled": lambda ask: ask() is True,
            "_C._autograd._top_saved_tensors_default_hooks": lambda get: get(False) is None,
            "autograd._is_checkpoint_valid": lambda ask: ask() is True,
            "autograd.Variable._execution_engine.queue_callback": callable,
            "Tensor._base": lambda _: (x := _leaf()).view(-1)._base is x,
        },
    )


def for_check() -> None:
    _require(
        "`gs.check`",
        {
            "_C._set_deterministic_algorithms": callable,
            "autograd.function.BackwardCFunction.apply": _is_what_backward_runs,
        },
    )


def for_lift() -> None:
    _require(
        "`gs.lift`",
        {
            "_C._autograd._get_sequence_nr": _numbers_the_next_node,
            "_C._has_storage": lambda ask: ask(_leaf()),
        },
    )


def for_fuse() -> None:
    _require(
        "`gs.fuse`",
        {
            "_C._autograd._top_saved_tensors_default_hooks": lambda get: get(False) is None,
            "nn.Module._replicate_for_data_parallel": callable,
            "nn.modules.module._global_forward_hooks": lambda hooks: isinstance(hooks, dict),
        },
    )


def _numbers_the_next_node(get: Any) -> bool:
    return bool(get() == _leaf().clone().grad_fn._sequence_nr())


@contextmanager
def imports_for(tool: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise unsupported(tool, str(error.name).removeprefix("torch.")) from error


def _require(tool: str, trials: Mapping[str, Callable[[Any], object]]) -> None:
    for path, trial in trials.items():
        if not working(path, trial):
            raise unsupported(tool, path)


def _leaf() -> Any:
    return torch.ones(1, requires_grad=True)


def _is_what_a_call_runs(_: object) -> bool:
    module = torch.nn.Module()
    vars(module)["_call_impl"] = lambda: True
    return module() is True


def _is_what_backward_runs(_: object) -> bool:
    """Whether a rule can be audited through its node. If it could not, a check would find nothing wrong."""

    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            ctx.save_for_backward(x)
            return x.clone()

    x = _leaf()
    y = Copy.apply(x)  # type: ignore[no-untyped-call]
    node = y.grad_fn
    if node._forward_cls is not Copy or len(node._raw_saved_tensors) != 1:
        return False
    node.apply = lambda dy: dy * 3
    y.backward()
    return bool(x.grad == 3 and list(node.next_functions[0][0]._input_metadata[0].shape) == [1])
