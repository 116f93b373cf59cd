"""Ops in compiled graphs: GRAPH_MODE and `ms.jit`.

MindSpore parses source and never runs it. So a call asks `specialise` for a function, which is generated here
from the operands' shapes and dtypes.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms

from gradsmith.compiler.differentiate import no_forward_mode, nonlinear_rule
from gradsmith.errors import GradsmithError, warn
from gradsmith.frameworks.mindspore import cells, fusing, portable
from gradsmith.frameworks.mindspore.graph import custom, rules
from gradsmith.frameworks.mindspore.graph.specialise import (
    exported,
    is_forward_mode,
    may_hold_forward_mode,
    register,
    specialise,
)
from gradsmith.frameworks.mindspore.refusals import RefusalCell
from gradsmith.frameworks.mindspore.tensors import Symbol
from gradsmith.kernels import cpu
from gradsmith.language.config import kernels_enabled_everywhere
from gradsmith.language.definition import Definition
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime import operands, schedule
from gradsmith.runtime.call import Call
from gradsmith.runtime.dispatch import entry_of
from gradsmith.runtime.op import Op
from gradsmith.runtime.route import Route


class Source:
    """A function of `(inputs, options)` in the making, and the objects that it names."""

    def __init__(self) -> None:
        self._scope: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        name = f"held{len(self._scope)}"
        self._scope[name] = value
        return name

    def load(self, body: Sequence[str]) -> Callable[..., Any]:
        text = cells.define("def call(inputs, options)", body)
        function: Callable[..., Any] = portable.load(text, self._scope).call
        return function

    def call(self, definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
        """Statements that return the op's result."""
        call, statements, names = self._operands(definition, args, kwargs)
        # MindSpore's forward mode differentiates backward by `dy`, which is right only if it is linear.
        for position in call.tensor_inputs if is_forward_mode() else ():
            if (culprit := nonlinear_rule(call.program.graph, frozenset({position}))) is not None:
                statements.append(
                    f"{names[position]} = {self._refusing(no_forward_mode(culprit), names[position])}"
                )
        culprit = nonlinear_rule(call.program.graph, frozenset(call.tensor_inputs))
        if culprit is not None and not is_forward_mode() and may_hold_forward_mode():
            warn(
                f"This graph uses forward mode, and `{culprit}`, whose rule is not linear in `dy`. "
                f"A tangent through that op is wrong.\n"
                f"Use reverse mode, or call `ms.jvp` outside the graph, where that is checked."
            )
        route = _route(call, with_bits=True)
        fused = _compiles(call, route)
        cell = rules.cell(route if fused else _route(call, with_bits=False), fused=fused)
        picked = f":{len(call.program.graph.outputs)}" if call.program.is_tuple else "0"
        return [*statements, f"return {self.name(cell)}({', '.join(names)})[{picked}]"]

    def vjp(
        self, definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> list[str]:
        call, statements, names = self._operands(definition, args, kwargs)
        dys, compute = entry_of("mindspore").checked_dys(call, dy), call.dtypes.compute
        route = _route(call, compute, with_bits=False).without(operands.unused(dys))
        cell = rules.cell(route, fused=_compiles(call, route))
        upstream = [
            f"ops.broadcast_to({_converted(0.0 if dy is None else dy, compute)}, {cells.shape_of(names)})"
            for dy in dys
        ]
        statements.append(
            f"all = {self.name(cell)}.bprop({', '.join(names)}, (), {cells.as_tuple(upstream)})"
        )
        gradients = route.plan.backward.gradients[: call.program.arity]
        picked = ["None" if gradient is None else f"all[{i}]" for i, gradient in enumerate(gradients)]
        return [*statements, f"return {cells.as_tuple(picked)}"]

    def _operands(
        self, definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Call, list[str], list[str]]:
        """The call, statements that make a float tensor of each operand and draw, and the names of those."""
        if definition.step is not definition:
            raise GradsmithError(
                f"The scan `{definition.name}` cannot be part of a compiled MindSpore graph, which is "
                f"what `ms.jit`, `ms.vmap`, `ms.jvp`, the Jacobians and `ms.export` make.\n"
                f"Call it in PyNative mode outside those, or call `{definition.name}.step` in a loop."
            )
        call = entry_of("mindspore").check(*definition.bind(args, kwargs))
        program, values = call.program, call.values
        known = [value.value if isinstance(value, Symbol) else value for value in values]
        operands.warn_if_lost(program, known, call.dtypes.result)
        names = [f"x{position}" for position in range(len(call.names))]
        expressions = [*map(_converted, values, call.gradient_dtypes)]
        for position in range(program.arity, len(values)):
            if call.names[position] in FLOAT_DTYPES and not values[position].is_held:
                error = operands.option_needs_gradient(program, position)
                expressions[position] = self._refusing(error, expressions[position])
        for like, shape in zip(program.noise, call.noise_shapes, strict=True):
            sizes = cells.shape_of([names[i] for i in like]) if operands.DYNAMIC in shape else shape
            expressions.append(f"ops.cast(ops.rand({sizes}), ms.{call.dtypes.compute})")
        return call, [f"{name} = {text}" for name, text in zip(names, expressions, strict=True)], names

    def _refusing(self, error: GradsmithError, expression: str) -> str:
        return f"{self.name(RefusalCell(str(error)))}({expression})"


def _route(call: Call, result: str | None = None, *, with_bits: bool) -> Route:
    """The call's route in a graph, where a number is a tensor too. `result` replaces the results' dtype."""
    work = fusing.pass_of(call, call.dtypes.compute)
    work = replace(work, outputs=[spec._replace(dtype=result or spec.dtype) for spec in work.outputs])
    return Route(work, call.tensor_inputs, call.gradient_dtypes, with_bits=with_bits)


def _compiles(call: Call, route: Route) -> bool:
    """Whether the route gets kernels. Backward's are tried now too, while the path can still change."""
    if _why_not_fused(call) is not None:
        return False
    try:
        for work in (route.forward, *route.stages.values()):
            for step in schedule.of_pass(work, schedule.Kernels()).steps:
                if isinstance(step, schedule.Loop):
                    fusing.compiled(step)
    except cpu.CannotLoad as error:
        cpu.give_up(call.program.graph, error)
        return False
    return True


def _converted(value: Any, dtype: str) -> str:
    if not isinstance(value, Symbol):
        return f"number('{float(value)!r}', ms.{dtype})"
    return value.expression if value.dtype == dtype else f"ops.cast({value.expression}, ms.{dtype})"


def _why_not_fused(call: Call) -> str | None:
    if (
        exported() is not None
        or os.environ.get("MS_COMPILER_CACHE_ENABLE") == "1"
        or ms.get_context("enable_compile_cache")
    ):
        return "the graph goes to a file, and kernels last only as long as their process"
    return fusing.why_not(call, kernels_enabled_everywhere()) or custom.unavailable()


class _Method:
    """`__call__` or `vjp` of one op."""

    def __init__(self, op: Op[...], name: str):
        self._op, self._name = op, name

    def eager(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        return getattr(type(self._op), self._name)(self._op, *inputs, **options)

    def compiled(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        source, definition = Source(), self._op._definition
        if self._name == "vjp":
            return source.load(source.vjp(definition, inputs[0], inputs[1:], options))
        return source.load(source.call(definition, inputs, options))


def make_parsable(op: Any) -> None:
    """Gives the op what the two functions below read."""
    if "_graph_methods" not in vars(op):
        op._graph_methods = _Method(op, "__call__"), _Method(op, "vjp")
        op._call_key, op._vjp_key = map(register, op._graph_methods)


def _call(self: Any, *inputs: Any, **options: Any) -> Any:
    return specialise(self._call_key, inputs, options)(inputs, options)


def _vjp(self: Any, *inputs: Any, **options: Any) -> Any:
    return specialise(self._vjp_key, inputs, options)(inputs, options)


def _parse_instead(method: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    """Makes MindSpore parse `stand_in` in place of a method of `Op`.

    MindSpore parses what a method wraps. Giving each op methods of its own would stop `torch.compile`.
    """
    vars(method).update(__signature__=inspect.signature(method), __wrapped__=stand_in)
    # MindSpore would compile two like calls once, and they would draw the same noise.
    for function in (method, stand_in):
        vars(function)["__function_forbid_reuse__"] = True


_parse_instead(Op.__call__, _call)
_parse_instead(Op.vjp, _vjp)
