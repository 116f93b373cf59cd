"""The fast path, for plain tensors in plain eager mode: it follows the plan, on kernels where it can.

At small sizes this Python is the whole cost of an op, so a call like a recent one runs as little as it can.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from gradsmith.compiler.plan import plan_without_bits
from gradsmith.compiler.program import Program
from gradsmith.frameworks.torch import private, tensors
from gradsmith.frameworks.torch.fused.guards import layout_key, picker
from gradsmith.frameworks.torch.fused.route import Route
from gradsmith.language.config import kernels_enabled
from gradsmith.language.value import as_float
from gradsmith.runtime import operands
from gradsmith.runtime.caches import keep

DEVICES = ("cpu", "cuda")
_PLAIN = (Tensor, Parameter)


def call(program: Program, values: tuple[Any, ...]) -> Tensor | None:
    """The result, or None if these values, noise included, are not for this path."""
    # Enough to tell the calls of one model apart. A guard then proves the guess.
    hint = values[0].numel() if type(values[0]) in _PLAIN else 0, is_grad_enabled(), kernels_enabled()
    try:
        types, pick, are_alike, route = program.graph.cache["torch recent"][hint]
    except KeyError:
        types = None
    if are_same_types := types == (*map(type, values),):
        given = pick(values)
        for tensor in given:
            if tensor.is_nested:
                return None  # torch 2.13's guard would abort the process.
    if not are_same_types or not are_alike(*given):
        if int in map(type, values):
            return call(
                program, tuple([as_float(value) if type(value) is int else value for value in values])
            )
        if (route := _route(program, values, hint)) is None:
            return None
    for position in route.number_inputs:
        if abs(values[position]) <= operands.LARGEST_LOST:
            operands.warn_if_lost(program, values, route.result_name)
    result: Tensor = _apply(*values, route) if route.wanted else route.forward(values)[0]
    return result


def _route(program: Program, values: tuple[Any, ...], hint: object) -> Route | None:
    if (key := layout_key(values)) is None:
        return None
    recording = is_grad_enabled()
    routes: dict[Any, Route] = program.graph.cache.setdefault(("torch routes", recording), {})
    if (route := routes.get(key)) is None:
        this = tensors.checked(program, values)
        if this.device.type not in DEVICES:
            return None
        route = keep(routes, key, Route(this, this.wanted() if recording else []))
    pick = picker([position for position, value in enumerate(values) if type(value) is not float])
    recent = tuple(map(type, values)), pick, private.tensor_guard(pick(values)), route
    keep(program.graph.cache.setdefault("torch recent", {}), hint, recent)
    return route


def vjp(this: tensors.Call, wanted: Sequence[int], dy: Tensor) -> Sequence[Tensor | None] | None:
    """The gradients, with no history, or None if these values are not for this path."""
    key, values = layout_key(this.values), this.values
    if key is None or this.device.type not in DEVICES:
        return None
    routes: dict[Any, Route] = this.program.graph.cache.setdefault("torch vjp", {})
    route = routes.get(key) or keep(routes, key, Route(this, wanted, plan_without_bits))
    given, numbers = (dy, *route.to_save(values)), route.numbers(values)
    with torch.no_grad():
        gradients = route.backward_for(given, numbers)(given + numbers)
        # The caller may modify them.
        return [dy.clone() if gradient is dy else gradient for gradient in gradients]


class Gradsmith(torch.autograd.Function):
    # With `ctx` in forward: a Function with `setup_context` costs over twice as much a call.
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        values, route = arguments[:-1], arguments[-1]
        outputs: Sequence[Tensor] = route.forward(values)
        ctx.state = route, route.numbers(values)
        ctx.save_for_backward(*route.to_save((*values, *outputs)))
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch.compiled import uncompiled

            return tuple(uncompiled(Gradsmith.backward, ctx, dy))
        route, numbers = ctx.state
        given = (dy, *ctx.saved_tensors)
        gradients: tuple[Tensor | None, ...] = route.backward_for(given, numbers)(given + numbers)
        return gradients


_apply = private.direct_apply(Gradsmith)
