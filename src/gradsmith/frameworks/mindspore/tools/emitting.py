"""Writes an op as a standalone module for MindSpore, in all its modes. This needs no MindSpore."""

import re
from functools import partial, reduce

from gradsmith.adapters.emitting.formulas import backward_of
from gradsmith.adapters.emitting.module import LayerStyle, Module
from gradsmith.adapters.emitting.options import Variant
from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.program import Program
from gradsmith.frameworks.mindspore import cells
from gradsmith.language.definition import Definition

_HELPERS = tuple(
    f"gradsmith.frameworks.mindspore.{name}" for name in ("tools.emitting_helpers", "operators", "tensors")
)
_LAYER = LayerStyle("nn.Cell", "construct(self, {})")
_UNMENDED = {"divide": "ops.Div()", **{name: f"ops.{name}" for name in ("exp", "expm1", "log1p", "tanh")}}


def module_source(definition: Definition) -> str:
    module = Module(definition, _HELPERS)
    setup = ["_get_past_first_scalar()"]
    function = module.function(partial(_runner, module, setup))
    code = "".join(module.definitions.values())
    own = [
        f"    {name} = {text}" for name, text in _UNMENDED.items() if re.search(rf"(?<![\w.]){name}\(", code)
    ]
    if own:
        setup += ["# Only the CPU's operators need mending.", "if not on_cpu():", *own]
    layer = module.layer(_LAYER)
    afterwards = []
    if any(variant.program.noise for variant in module.variants):
        afterwards = [
            "# MindSpore would compile two like calls once, and they would draw the same noise.\n"
            f"{module.name}.__function_forbid_reuse__ = True"
        ]
    return module.text("for MindSpore", [function, *afterwards, layer], list(dict.fromkeys(setup)))


def _runner(module: Module, setup: list[str], variant: Variant) -> str:
    """The rule's Cell returns the compute dtype, so that one Cell serves every dtype."""
    program = variant.program
    cell = _cell(module, program)
    rule = f"{cell}_instance"
    setup.append(f"{rule} = {cell}()")
    names = module.names("compute", "result")
    given = [names.fresh(node.attr) for node in program.graph.inputs]
    count = len(given) - len(program.noise)
    inputs, options = given[: program.arity], given[program.arity : count]
    body = [
        f"compute, result = dtypes_for({', '.join(f'dtype_of({name})' for name in inputs)})",
        *(f"{name} = as_input({name}, compute)" for name in inputs),
        *(f"{name} = as_option({name}, compute)" for name in options),
        *(
            f"{name} = ops.cast(ops.rand({cells.shape_of([given[position] for position in like])}), compute)"
            for name, like in zip(given[count:], program.noise, strict=True)
        ),
        f"return rounded({rule}({', '.join(given)}), result)",
    ]
    runner = module.define_function("", given[:count], body)
    if program.noise:
        setup.append(f"{runner}.__function_forbid_reuse__ = True")
    return runner


def _cell(module: Module, program: Program) -> str:
    backward = backward_of(program)
    scalars = set(program.graph.inputs[program.arity : len(program.graph.inputs) - len(program.noise)])

    def formula(role: str, graph: Graph, full: frozenset[int]) -> tuple[str, list[str]]:
        scalar = frozenset(position for position, node in enumerate(graph.inputs) if node in scalars)
        usage = Usage(frozenset(), scalar, full)
        names = module.names("dtype", "parts")
        name = module.define(role, lambda name: cells.function_source(name, graph, usage))
        return name, [names.fresh(node.attr) for node in graph.inputs]

    name, given = formula("forward", program.graph, frozenset())
    body = [
        f"dtype = dtypes_for({', '.join(f'{one}.dtype' for one in given)})[0]",
        f"return {name}(dtype, dtype, {', '.join(given)})[0]",
    ]
    value = module.define_function("value", given, body)
    stages = []
    for stage in backward.stages:
        # A stage's first input is a gradient in the compute dtype, and has the stage's shape.
        name, given = formula("backward", stage.graph, frozenset({0}))
        parts = [reduce("first_order({}, {})".format, given, f"parts[{i}]") for i in range(len(stage.sums))]
        body = [
            f"parts = {name}({given[0]}.dtype, {given[0]}.dtype, {', '.join(given)})",
            f"return {cells.as_tuple(parts)}",
        ]
        stages.append(module.define_function("gradients", given, body) + "({})")

    def write(name: str) -> str:
        # In PyNative, MindSpore 2.10 hands `bprop` a tuple of one gradient unpacked, so return no tuple.
        text = cells.cell_source(name, program.graph, backward, value + "({})", stages)
        return text.replace("dout[0]", "dout")

    return module.define("cell", write)
