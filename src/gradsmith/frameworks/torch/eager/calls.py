"""The eager path, for plain tensors in plain eager mode. It follows the plan, on kernels where it can.

At small sizes this Python is the whole cost of an op, so a call like a recent one runs as little as it can.
Where the native node has been built, it takes the place of the guards and Functions here for CPU tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from gradsmith.compiler.memo import keep
from gradsmith.compiler.program import Program
from gradsmith.frameworks.torch import private, tensors
from gradsmith.frameworks.torch.eager import native, node
from gradsmith.frameworks.torch.eager.route import RECENT_LAYOUTS, BoundRoute
from gradsmith.frameworks.torch.fused.guards import PLAIN, guarded, layout_key
from gradsmith.frameworks.torch.fused.steps import DEVICES
from gradsmith.language.config import kernels_enabled
from gradsmith.language.value import as_float
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call

# A route behind a guard: from a call's values to its result, or to None if they do not fit the route.
Attempt = Callable[[tuple[Any, ...]], Any]


@dataclass
class _Routes:
    """The routes that one op has taken."""

    recent: dict[object, tuple[Attempt, ...]] = field(default_factory=dict)  # by hint, the newest first
    of_node: dict[bytes, object] = field(default_factory=dict)  # by the native node's own key
    of_calls: dict[object, BoundRoute] = field(default_factory=dict)  # by grad mode and layout
    of_vjps: dict[object, BoundRoute] = field(default_factory=dict)  # by layout


def why_not(checked: Call) -> str | None:
    """Why a call cannot take this path, if it cannot."""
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
    routes = program.caches[_Routes]
    if native.MODULE and kernels_enabled() is True and not private.MISSING:
        while type(result := native.MODULE.forward(routes.of_node, values)) is bytes:
            if (route := _route(routes, _with_floats(values), checked)) is None:
                return None
            text = node.described(route)
            keep(routes.of_node, result, text and native.MODULE.entry(text))
        if result is not None:
            return result
    if not private.seems_plain_mode():
        return None
    # Enough to tell most calls of one model apart. A guard then proves the guess.
    hint = values[0].numel() if type(values[0]) in PLAIN else 0, is_grad_enabled(), kernels_enabled()
    for attempt in routes.recent.get(hint, ()):
        if (result := attempt(values)) is not None:
            return result
    if int in map(type, values):
        return call(program, _with_floats(values), checked)
    if not private.is_plain_mode() or (route := _route(routes, values, checked)) is None:
        return None
    run = _runner(route)
    if any(0 < abs(values[position]) <= route.lost for position in route.number_inputs):
        operands.warn_if_lost(program, values, route.result)
    else:
        attempts = guarded(run, values, route.number_inputs, route.lost), *routes.recent.get(hint, ())
        keep(routes.recent, hint, attempts[:RECENT_LAYOUTS])
    return run(*values)


def _with_floats(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([as_float(value) if type(value) is int else value for value in values])


def _runner(route: BoundRoute) -> Callable[..., Any]:
    if route.wanted:
        return partial(_apply_several if route.is_tuple else _apply, route)
    if route.is_tuple:
        return lambda *values: tuple(route.forward(values))
    return lambda *values: route.forward(values)[0]


def _route(routes: _Routes, values: tuple[Any, ...], checked: Call | None) -> BoundRoute | None:
    if (layout := layout_key(values)) is None:
        return None
    key = is_grad_enabled(), layout
    if (route := routes.of_calls.get(key)) is None and checked is not None and checked.place.type in DEVICES:
        return keep(routes.of_calls, key, BoundRoute(checked, tensors.wanted(values) if key[0] else []))
    return route


def vjp(checked: Call, values: Sequence[Any], dys: Sequence[Tensor | None]) -> Sequence[Tensor | None] | None:
    """The gradients, with no history, or None if these values are not for this path."""
    if why_not(checked) is not None:
        return None
    routes, key = checked.program.caches[_Routes].of_vjps, layout_key(values)
    route = routes.get(key) or keep(routes, key, BoundRoute(checked, checked.tensor_inputs, with_bits=False))
    with torch.no_grad():
        gradients = route.gradients(dys, route.to_save(values), route.numbers(values))[1:]
        # The caller may modify them.
        return [
            torch.clone(one) if isinstance(one, Tensor) and id(one) == id(dys[0]) else one
            for one in gradients
        ]


class Gradsmith(torch.autograd.Function):
    """The Function that follows the route of an op with one result."""

    # With `ctx` in forward: a Function with `setup_context` costs over twice as much a call.
    @staticmethod
    def forward(ctx: Any, route: BoundRoute, *values: Any) -> Tensor:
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
    """The Function that follows the route of an op that returns a tuple."""

    @staticmethod
    def forward(ctx: Any, route: BoundRoute, *values: Any) -> tuple[Tensor, ...]:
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
