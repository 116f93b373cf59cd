"""The back end for torch's tensors. It chooses among the eager, the exporting and the portable path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.plan import Plan, plan
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import autograd, distributed, exporting, portable, scans, tensors
from gradsmith.frameworks.torch.eager import calls as eager
from gradsmith.frameworks.torch.eager.route import BoundRoute
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.entry import Arguments, Entry, Keywords

# `torch.compile` makes a number symbolic once it has changed.
_SYMBOLIC = (torch.SymFloat, torch.SymInt)


class _Torch(Entry):
    """The back end for torch, with shortcuts for eager calls and for torch's tracers."""

    name = "torch"
    portable = autograd.PORTABLE

    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch import compiled

            return compiled.call(definition, args, kwargs)
        program, values = definition.bind(args, kwargs)
        if not program.noise and (result := eager.call(program, values)) is not None:
            return result
        if (tracer := _fx_tracer(values)) is not None:
            return tracer.create_proxy("call_function", definition.op, args, dict(kwargs))
        call = self.check(program, values)
        # Under the program as it was before it was fitted, which is where the next call looks.
        result = eager.call(program, tuple(call.values), call) if _is_direct(program, values, call) else None
        return self.result(call) if result is None else result

    def check(self, program: Program, given: Sequence[Any]) -> Call:
        if program.timing and exporting.is_active():
            raise scans.cannot_record(program.name)
        return super().check(program, given)

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch import compiled

            # To `compiled.call`, no `dy` means a plain call. Its error is raised outside the graph.
            if dy is None:
                return tuple(compiled.uncompiled(self.vjp, definition, dy, args, kwargs))
            return tuple(compiled.call(definition, args, kwargs, dy))
        program, values = definition.bind(args, kwargs)
        if (tracer := _fx_tracer((*(dy if isinstance(dy, tuple | list) else [dy]), *values))) is not None:
            op: Any = definition.op
            gradients = tracer.create_proxy("call_function", op.vjp, (dy, *args), dict(kwargs))
            return tuple(gradients[position] for position in range(program.arity))
        return super().vjp(definition, dy, args, kwargs)

    def explain(self, definition: Definition, args: Arguments, kwargs: Keywords) -> str:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch.compiled import uncompiled

            return str(uncompiled(self.explain, definition, args, kwargs))
        return super().explain(definition, args, kwargs)

    def forward(self, call: Call, values: Sequence[Any]) -> Sequence[Tensor]:
        if (result := eager.call(call.program, tuple(values), call)) is not None:
            return result if call.program.is_tuple else (result,)
        return exporting.run(call, values) if exporting.is_active() else autograd.run(call.task, values)

    def last_state(self, state: Tensor, axis: int) -> Tensor:
        # torch refuses `detach_()` on a view, and a change with history to one that was made without.
        return state.squeeze(axis).clone()

    def gradients(
        self, call: Call, values: Sequence[Any], dys: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        has_history = torch.is_grad_enabled() and tensors.wanted([*dys, *values])
        found = None if has_history else eager.vjp(call, values, dys)
        return super().gradients(call, values, dys) if found is None else found

    def tensor(self, value: Any) -> Any:
        if not isinstance(value, (Tensor, *_SYMBOLIC)) and framework_of(type(value)) == "keras":
            # On Keras's torch backend, a layer's weight is a variable that holds a tensor.
            value = getattr(value, "value", None)
        if isinstance(value, Tensor):
            return distributed.summed(value) if value.layout == torch.strided else None
        return value if isinstance(value, _SYMBOLIC) else None

    def operand(self, program: Program, position: int, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_nested:
            raise operands.not_dense(program, position, "a nested tensor", "`.to_padded_tensor()`")
        if isinstance(value, Tensor) and value.layout != torch.strided:
            kind = f"a sparse or blocked tensor ({value.layout})"
            raise operands.not_dense(program, position, kind, "`.to_dense()`")
        tensor = self.tensor(value)
        if position >= program.arity and tensors.wanted([tensor]):
            raise operands.option_needs_gradient(program, position)
        return tensor

    def dtype_of(self, tensor: Any) -> str | None:
        return tensors.name_of(tensor.dtype) if isinstance(tensor, Tensor) else None

    def broadcast(self, shapes: Sequence[Any]) -> tuple[int, ...]:
        """Under `jit.trace` shapes stay out of Python, where they would be frozen."""
        return () if tensors.is_jit_tracing() else tensors.broadcast(shapes)

    def is_long(self, size: Any) -> bool:
        # Under `jit.trace` a size is a tensor.
        return super().is_long(int(size) if isinstance(size, Tensor) else size)

    def place(self, program: Program, values: Sequence[Any]) -> torch.device:
        devices = {i: value.device for i, value in enumerate(values) if tensors.has_device(value)}
        if len(set(devices.values())) > 1:
            listed = ", ".join(f"`{program.label(i)}` on {device}" for i, device in devices.items())
            raise GradsmithError(
                f"`{program.name}` got tensors on several devices: {listed}.\nMove them to one."
            )
        return next(iter(devices.values()), torch.device("cpu"))

    def noise(self, call: Call) -> list[Tensor]:
        values, dtype = list(call.values), DTYPES[call.dtypes.compute]
        for like in call.program.noise:
            given = [values[position].detach() for position in like if isinstance(values[position], Tensor)]
            template = torch.broadcast_tensors(*given)[0] if given else torch.empty(())  # type: ignore[no-untyped-call]
            # In logical order, so that a seed gives the same draws in every layout.
            values.append(
                torch.rand_like(
                    template, dtype=dtype, device=call.place, memory_format=torch.contiguous_format
                )
            )
        return values[len(call.values) :]

    def upstream(self, call: Call, dy: Any) -> Tensor:
        if not isinstance(dy, Tensor):
            dy = portable.number(dy, DTYPES[call.dtypes.compute], call.place)
        try:
            return dy.expand(tensors.broadcast(call.shapes) if tensors.is_jit_tracing() else call.shape)  # type: ignore[no-any-return]
        except RuntimeError as error:
            raise ValueError from error

    def usage(self, call: Call) -> Usage:
        return autograd.usage(call.tensor_inputs, call.shapes)

    def plan(self, call: Call) -> Plan:
        if eager.why_not(call) is None:
            return BoundRoute(call, _explained(call)).route.plan
        return plan(call.program.graph, autograd.usage(_explained(call), call.shapes))

    def path(self, call: Call) -> str:
        reason = eager.why_not(call)
        return BoundRoute(call, _explained(call)).path() if reason is None else f"portable, because {reason}"


ENTRY = _Torch()


def _is_direct(program: Program, given: Sequence[Any], call: Call) -> bool:
    """Whether the graph takes just these operands, and its outputs are the op's results as they stand."""
    if program.noise or len(call.values) != len(given):
        return False
    if program.timing is None:
        return True
    # A state may gain a time axis on the way in, and loses it on the way out.
    states, _, returns_states = program.timing
    return not returns_states and all(call.values[at] is given[at] or not call.names[at] for at in states)


def _explained(call: Call) -> list[int]:
    """The inputs whose gradients `explain` shows. If none requires grad, it shows what training would do."""
    return tensors.wanted(call.values) or call.tensor_inputs


def _fx_tracer(values: Sequence[Any]) -> Any:
    return next((value.tracer for value in values if isinstance(value, Proxy)), None)
