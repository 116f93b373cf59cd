"""The target "mindspore" of `gs.emit`: an op as a standalone module for all of MindSpore's modes."""

import re
from collections.abc import Sequence
from functools import reduce

from gradsmith.adapters.emitting import drop_in, emitter, formulas
from gradsmith.adapters.emitting.axes import AXES, fitted
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.adapters.emitting.layers import LayerStyle, layer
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
        return parameter if one.persistent else tensor

    return drop_in.in_containers(state, "nn.Cell()", one_of, lambda one: not one.persistent)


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
        return draft.text("for MindSpore", [*public, layer(draft, _LAYER)])


def _runner(draft: Draft, program: Program) -> str:
    """Defines the function that converts a variant's operands, calls its Cell, and rounds the results."""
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
    """Defines the Cell that has the rule. It returns the compute dtype, so one Cell serves every dtype."""
    program, axes = fitted(draft, program, "ms.constexpr(check=False)")
    extra, is_single = [AXES] if axes else [], len(program.graph.outputs) == 1
    backward = differentiate(program.graph, formulas.usage_of(program))
    scalars = {program.graph.inputs[position] for position in formulas.option_positions(program)}

    def define(role: str, graph: Graph, usage: Usage) -> str:
        """Defines a function of the graph's inputs, which gives its outputs in the compute dtype."""
        scalar = frozenset(position for position, node in enumerate(graph.inputs) if node in scalars)
        names = draft.names(*cells.RESERVED, *extra)
        given, statements, results = cells.listing(graph, usage._replace(scalar=scalar), names)
        if role == "forward":
            first = [f"{one} = {axes}({cells.shapes_of(given)})" for one in extra]
            first.append(f"dtype = dtypes_for({', '.join(f'{one}.dtype' for one in given)})[0]")
            # In PyNative, MindSpore 2.10 hands `bprop` a tuple of one gradient unpacked, so return no tuple.
            last = f"return {results[0] if is_single else cells.as_tuple(results)}"
            return draft.define_function(role, given, [*first, *statements, last])
        sealed = [reduce("first_order({}, {})".format, given, f"parts[{i}]") for i in range(len(results))]
        statements = [line for line in statements if not line.startswith(f"{given[0]} = ")]
        body = [f"dtype = {given[0]}.dtype", *statements, f"parts = {cells.as_tuple(results)}"]
        return draft.define_function(role, [*given, *extra], [*body, f"return {cells.as_tuple(sealed)}"])

    value = define("forward", program.graph, Usage(frozenset()))
    # A stage's first input is a gradient in the compute dtype, and has the stage's shape.
    names = [
        define("backward", one.graph, Usage(frozenset(), full=frozenset({0}))) for one in backward.stages
    ]
    stages = [f"{name}({{}}, {axes}({{shapes}}))" if axes else f"{name}({{}})" for name in names]

    def write(name: str) -> str:
        text = cells.cell_source(name, program.graph, backward, value + "({})", stages)
        if draft.has_one_input:
            text = re.sub(r"sum_to\((parts\[\d+\]), \w+\.shape\)", r"\1", text)
        return text.replace("dout[0]", "dout") if is_single else text

    return draft.define("cell", write)
