"""The target "mindspore" of `gs.emit`: an op as a standalone module for all of MindSpore's modes."""

import re
from collections.abc import Sequence
from functools import reduce

from gradsmith.adapters.emitting import drop_in, emitter, formulas
from gradsmith.adapters.emitting.axes import AXES, fitted
from gradsmith.adapters.emitting.draft import Draft, LayerStyle
from gradsmith.compiler.differentiate import Usage, differentiate
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.program import Program
from gradsmith.frameworks.mindspore import cells

_HELPERS = tuple(
    f"gradsmith.frameworks.mindspore.{name}" for name in ("tools.emitting_helpers", "operators", "tensors")
)


def _declare(state: Sequence[drop_in.Owned]) -> list[str]:
    def one_of(one: drop_in.Owned) -> str:
        tensor = f"Tensor({one.literal}){'.astype(ms.bfloat16)' * (one.dtype == 'bfloat16')}"
        # MindSpore's checkpoints leave buffers out, so one that is to be saved is a frozen Parameter.
        parameter = f"ms.Parameter({tensor}, {one.name!r}{', requires_grad=False' * (not one.trainable)})"
        return drop_in.assignment(one.name, parameter) if one.persistent else drop_in.buffer_in(one, tensor)

    return drop_in.in_containers(state, "nn.Cell()", one_of)


_LAYER = LayerStyle(
    "nn.Cell", "construct(self, {})", drop_in.Ownership(_declare, lambda one: drop_in.attribute(one.name))
)
_UNMENDED = {
    "divide": "ops.Div()",
    **{name: f"ops.{name}" for name in ("exp", "expm1", "log", "log1p", "tanh")},
}


@emitter
class MindSporeEmitter:
    target, rank, helpers = "mindspore", 3, _HELPERS

    def write(self, draft: Draft) -> str:
        draft.setup.append("_get_past_first_scalar()")
        public = [draft.function(_runner)]
        called = set(re.findall(r"(?<![\w.])(\w+)\(", "".join(draft.definitions.values())))
        if unmended := [f"    {name} = {text}" for name, text in _UNMENDED.items() if name in called]:
            draft.setup += ["# Only the CPU's operators need mending.", "if not on_cpu():", *unmended]
        if draft.has_noise:
            public.append(
                "# MindSpore would compile two like calls once, and they would draw the same noise.\n"
                f"{draft.name}.__function_forbid_reuse__ = True"
            )
        return draft.text("for MindSpore", [*public, draft.layer(_LAYER)])


def _runner(draft: Draft, program: Program) -> str:
    """The rule's Cell returns the compute dtype, so that one Cell serves every dtype."""
    cell = _cell(draft, program)
    rule = f"{cell}_instance"
    draft.setup.append(f"{rule} = {cell}()")
    names = draft.names("compute", "result", "ys")
    given = [names.fresh(node.attr) for node in program.graph.inputs]
    count = formulas.option_positions(program).stop
    inputs, options = given[: program.arity], given[program.arity : count]
    body = [
        f"compute, result = dtypes_for({', '.join(f'dtype_of({name})' for name in inputs)})",
        *(f"{name} = as_input({name}, compute)" for name in inputs),
        *(f"{name} = as_option({name}, compute)" for name in options),
        *(
            f"{name} = ops.cast(ops.rand({cells.shape_of([given[position] for position in like])}), compute)"
            for name, like in zip(given[count:], program.noise, strict=True)
        ),
        f"ys = {rule}({', '.join(given)})",
    ]
    total = len(program.graph.outputs)
    ys = [f"ys[{index}]" for index in range(total)] if total > 1 else ["ys"]
    ys = ys if program.widens else [f"rounded({y}, result)" for y in ys]
    body.append(f"return {cells.as_tuple(ys) if program.is_tuple else ys[0]}")
    runner = draft.define_function("", given[:count], body)
    if program.noise:
        draft.setup.append(f"{runner}.__function_forbid_reuse__ = True")
    return runner


def _cell(draft: Draft, program: Program) -> str:
    program, axes = fitted(draft, program, "ms.constexpr(check=False)")
    extra, is_single = [AXES] if axes else [], len(program.graph.outputs) == 1
    backward = differentiate(program.graph, formulas.usage_of(program))
    scalars = {program.graph.inputs[position] for position in formulas.option_positions(program)}

    def formula(role: str, graph: Graph, full: frozenset[int]) -> tuple[str, list[str]]:
        scalar = frozenset(position for position, node in enumerate(graph.inputs) if node in scalars)
        usage = Usage(frozenset(), scalar, full)
        names = draft.names("dtype", "parts", *extra)
        name = draft.define(role, lambda name: cells.function_source(name, graph, usage, extra))
        return name, [names.fresh(node.attr) for node in graph.inputs]

    name, given = formula("forward", program.graph, frozenset())
    body = [
        *(f"{one} = {axes}({cells.shapes_of(given)})" for one in extra),
        f"dtype = dtypes_for({', '.join(f'{one}.dtype' for one in given)})[0]",
        f"return {name}(dtype, dtype, {', '.join([*given, *extra])}){'[0]' * is_single}",
    ]
    value = draft.define_function("value", given, body)
    stages = []
    for stage in backward.stages:
        # A stage's first input is a gradient in the compute dtype, and has the stage's shape.
        name, given = formula("backward", stage.graph, frozenset({0}))
        parts = [reduce("first_order({}, {})".format, given, f"parts[{i}]") for i in range(len(stage.sums))]
        body = [
            f"parts = {name}({given[0]}.dtype, {given[0]}.dtype, {', '.join([*given, *extra])})",
            f"return {cells.as_tuple(parts)}",
        ]
        name = draft.define_function("gradients", [*given, *extra], body)
        stages.append(f"{name}({{}}, {axes}({{shapes}}))" if axes else f"{name}({{}})")

    def write(name: str) -> str:
        # In PyNative, MindSpore 2.10 hands `bprop` a tuple of one gradient unpacked, so return no tuple.
        text = cells.cell_source(name, program.graph, backward, value + "({})", stages)
        return text.replace("dout[0]", "dout") if is_single else text

    return draft.define("cell", write)
