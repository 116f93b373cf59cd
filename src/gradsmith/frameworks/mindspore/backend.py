"""The back end for MindSpore's tensors in PyNative mode. A compiled graph uses only its checks."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops
from mindspore.graph.jit_context import jit_context

from gradsmith.compiler.memo import keep
from gradsmith.compiler.plan import Plan
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import autograd, fusing, operators
from gradsmith.frameworks.mindspore.graph.graphs import make_parsable
from gradsmith.frameworks.mindspore.tensors import DTYPES, Symbol, is_learned, name_of
from gradsmith.kernels import cpu
from gradsmith.language.config import kernels_enabled
from gradsmith.language.definition import Definition
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.entry import Arguments, Entry, Keywords
from gradsmith.runtime.route import NUMBER

_DYNAMIC_RANK = (-2,)


class _MindSpore(Entry):
    """The back end. A call's `place` is whether it runs on kernels, and its `extra` is its `BoundPass`."""

    name = "mindspore"
    portable = autograd.PORTABLE

    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return super().apply(definition, args, kwargs)
        except cpu.CannotLoad as error:
            _give_up(definition.bind(args, kwargs)[0], error)
            return super().apply(definition, args, kwargs)

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        try:
            return super().vjp(definition, dy, args, kwargs)
        except cpu.CannotLoad as error:
            _give_up(definition.bind(args, kwargs)[0], error)
            return super().vjp(definition, dy, args, kwargs)

    def bind(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Call:
        program, given = definition.bind(args, kwargs)
        checked, key = program.caches[_Checked], (kernels_enabled(), *map(_key, given))
        if (call := checked.get(key)) is None:
            call = self.check(program, given)
            call = call._replace(values=[], place=fusing.why_not(call, kernels_enabled()) is None)
            call = keep(
                checked, key, call._replace(extra=autograd.BoundPass(call.task, fusing.pass_of(call)))
            )
        if program.timing:
            # Its states get a time axis in each call.
            return self.check(program, given)._replace(place=call.place, extra=call.extra)
        values = [
            value if name or type(value) is float else operands.number(program, position, value, self.name)
            for position, (value, name) in enumerate(zip(given, call.names, strict=False))
        ]
        return Call(call.program, values, *call[2:])

    def graph_inputs(self, call: Call) -> list[Any]:
        program = call.program
        if jit_context():
            raise GradsmithError(
                f'`{program.name}` is called under `ms.jit(capture_mode="trace")`, which would drop its '
                f"rule.\nUse the default capture mode."
            )
        values = super().graph_inputs(call)
        for position, name in enumerate(call.names[: len(call.values)]):
            if name and name not in FLOAT_DTYPES:
                values[position] = ops.cast(values[position], DTYPES[call.dtypes.compute])
            elif (
                name
                and position >= program.arity
                and program.graph.inputs[position] is not getattr(program.graph, "clock", None)
            ):
                error = operands.option_needs_gradient(program, position)
                values[position] = autograd.refusing(values[position], error)
        return values

    def noise(self, call: Call) -> list[Tensor]:
        if autograd.is_recomputed():
            # MindSpore 2.10 restores only the generator behind `mint`, which cannot draw on the CPU.
            raise GradsmithError(
                f"`{call.program.name}` draws noise inside `recompute`, which would draw it anew for "
                f"backward and so give a wrong gradient.\n"
                f"Call it outside the recomputed block, or use `ms.jit`."
            )
        return [ops.cast(ops.rand(shape), DTYPES[call.dtypes.compute]) for shape in call.noise_shapes]

    def forward(self, call: Call, values: Sequence[Any]) -> Sequence[Tensor]:
        return autograd.apply(call.extra, values, call.program.arity)

    def gradients(
        self, call: Call, values: Sequence[Any], dys: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        return autograd.vjp(call, values, dys)

    def tensor(self, value: Any) -> Any:
        return value if isinstance(value, Tensor | Symbol) else None

    def operand(self, program: Program, position: int, value: Any) -> Any:
        if isinstance(value, ms.COOTensor | ms.CSRTensor):
            raise operands.not_dense(program, position, "sparse", "`.to_dense()`")
        if self.tensor(value) is not None and value.shape == _DYNAMIC_RANK:
            raise GradsmithError(
                f"{operands.describe(program, position)} has a dynamic rank.\n"
                f"Give it a fixed number of axes, whose sizes may be None."
            )
        if position >= program.arity and is_learned(value):
            raise operands.option_needs_gradient(program, position)
        return self.tensor(value)

    def dtype_of(self, tensor: Any) -> str | None:
        name = name_of(tensor.dtype)
        return None if name == NUMBER else name

    def upstream(self, call: Call, dy: Any) -> Any:
        """`dy` in the result's shape. While a graph is compiled, it is only checked."""
        if operands.broadcast([self.shape_of(dy), call.shape]) != call.shape:
            raise ValueError
        if any(isinstance(value, Symbol) for value in (*call.values, dy)):
            return dy
        compute = DTYPES[call.dtypes.compute]
        dy = operators.number(repr(dy), compute) if type(dy) is float else ops.cast(dy, compute)
        return dy if dy.shape == call.shape else ops.broadcast_to(dy, call.shape)

    def plan(self, call: Call) -> Plan:
        planned: Plan = call.extra.route(frozenset(call.tensor_inputs)).route.plan
        return planned

    def path(self, call: Call) -> str:
        reason = fusing.why_not(call, kernels_enabled())
        return (
            f"portable, because {reason}"
            if reason
            else "fused CPU kernels, because the inputs are CPU tensors"
        )

    def prepare(self, definition: Definition) -> None:
        make_parsable(definition.op)


ENTRY = _MindSpore()


class _Checked(dict[object, Call]):
    """A program's calls so far, without their values.

    They are not kept with its graph, which a scan shares with its step, and with scans along other axes.
    """


def _give_up(program: Program, error: cpu.CannotLoad) -> None:
    """Takes the whole op off its kernels, since forward and backward share one path."""
    cpu.give_up(program.graph, error)
    for call in program.caches[_Checked].values():
        # A scan, or an op with reductions, runs graphs that are fitted to its calls.
        cpu.give_up(call.program.graph, error)
    program.caches[_Checked].clear()


def _key(value: Any) -> Any:
    """All that the checks and the choice of path depend on."""
    return (value.shape, value.dtype, is_learned(value)) if isinstance(value, Tensor) else type(value)
