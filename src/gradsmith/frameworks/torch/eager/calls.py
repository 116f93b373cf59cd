"""The eager path, for plain tensors in plain eager mode. It follows the plan, on kernels where it can.

At small sizes this Python is the whole cost of an op, so a call like a recent one runs as little as it can.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import keep, per_graph
from gradsmith.compiler.program import Program
from gradsmith.frameworks.torch import private, tensors
from gradsmith.frameworks.torch.eager.route import BoundRoute
from gradsmith.frameworks.torch.fused.guards import layout_key
from gradsmith.frameworks.torch.fused.steps import DEVICES
from gradsmith.language.config import kernels_enabled
from gradsmith.language.value import as_float
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.running import picker

_PLAIN = (Tensor, Parameter)


class _Recent(NamedTuple):
    """A route, and the guard that proves in one step that other values can take it."""

    types: tuple[type, ...]
    pick: Callable[[Sequence[Any]], Sequence[Tensor]]
    are_alike: Callable[..., bool]
    route: BoundRoute


@dataclass
class _Routes:
    """The routes that one op has taken."""

    recent: dict[object, _Recent] = field(default_factory=dict)  # by hint
    of_calls: dict[object, BoundRoute] = field(default_factory=dict)  # by grad mode and layout
    of_vjps: dict[object, BoundRoute] = field(default_factory=dict)  # by layout


@per_graph
def _routes(graph: Graph) -> _Routes:
    return _Routes()


def why_not(checked: Call) -> str | None:
    if private.MISSING:
        return f"this torch has no `{private.MISSING[0]}`, which the guards of the kernels need"
    if not private.is_plain_mode():
        return "a transform, a tracer or a dispatch mode is active"
    if checked.place.type not in DEVICES:
        return f"there are no kernels for {checked.place.type}"
    if layout_key(checked.values) is None:
        return "an input is empty, or is a subclass, wrapper or lazy view of a tensor"
    return None


def call(program: Program, values: tuple[Any, ...], checked: Call | None = None) -> Any:
    """What the op returns, or None if these values, noise included, are not for this path.

    Only values that have been `checked` get a new route.
    """
    if not private.is_plain_mode():
        return None
    # Enough to tell the calls of one model apart. A guard then proves the guess.
    hint = values[0].numel() if type(values[0]) in _PLAIN else 0, is_grad_enabled(), kernels_enabled()
    routes = _routes(program.graph)
    try:
        types, pick, are_alike, route = routes.recent[hint]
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
        if (found := _route(routes, values, hint, checked)) is None:
            return None
        route = found
    for position in route.number_inputs:
        if abs(values[position]) <= operands.LARGEST_LOST:
            operands.warn_if_lost(program, values, route.result)
    if program.is_tuple:
        return _apply_several(*values, route) if route.wanted else tuple(route.forward(values))
    return _apply(*values, route) if route.wanted else route.forward(values)[0]


def _route(routes: _Routes, values: tuple[Any, ...], hint: object, checked: Call | None) -> BoundRoute | None:
    if (layout := layout_key(values)) is None:
        return None
    key = is_grad_enabled(), layout
    if (route := routes.of_calls.get(key)) is None:
        if checked is None or checked.place.type not in DEVICES:
            return None
        route = keep(routes.of_calls, key, BoundRoute(checked, tensors.wanted(values) if key[0] else []))
    pick = picker([position for position, value in enumerate(values) if type(value) is not float])
    keep(
        routes.recent,
        hint,
        _Recent(tuple(map(type, values)), pick, private.tensor_guard(pick(values)), route),
    )
    return route


def vjp(checked: Call, values: Sequence[Any], dys: Sequence[Tensor | None]) -> Sequence[Tensor | None] | None:
    """The gradients, with no history, or None if these values are not for this path."""
    if why_not(checked) is not None:
        return None
    routes, key = _routes(checked.program.graph).of_vjps, layout_key(values)
    route = routes.get(key) or keep(routes, key, BoundRoute(checked, checked.tensor_inputs, with_bits=False))
    with torch.no_grad():
        gradients = route.gradients(dys, route.to_save(values), route.numbers(values))
        # The caller may modify them.
        return [
            torch.clone(one) if isinstance(one, Tensor) and id(one) == id(dys[0]) else one
            for one in gradients
        ]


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


class GradsmithSeveral(torch.autograd.Function):
    """The same, for an op that returns a tuple."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        values, route = arguments[:-1], arguments[-1]
        outputs = route.forward(values)
        ctx.state = route, route.numbers(values)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*route.to_save((*values, *outputs)))
        return tuple(outputs[: len(route.route.work.outputs)])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch.compiled import uncompiled

            return tuple(uncompiled(GradsmithSeveral.backward, ctx, *dys))
        route, numbers = ctx.state
        if all(dy is None for dy in dys):
            return (None,) * len(ctx.needs_input_grad)
        return tuple(route.gradients(dys, ctx.saved_tensors, numbers))


_apply, _apply_several = map(private.direct_apply, (Gradsmith, GradsmithSeveral))
