"""Writes an op as a standalone module of Triton kernels for PyTorch. This needs neither of them.

One kernel has to serve every call, so it reads each operand as either a scalar or a dense tensor of the
result's shape. The module's helpers do all other broadcasting, and the sums.
"""

from gradsmith.adapters.emitting import formulas
from gradsmith.adapters.emitting.module import Module
from gradsmith.adapters.emitting.options import Variant
from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.plan import Plan, plan
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.tools import emitting
from gradsmith.kernels.gpu import text
from gradsmith.language.definition import Definition

HELPERS = ("gradsmith.frameworks.torch.tools.gpu_emitting_helpers", *emitting.HELPERS)


def module_source(definition: Definition) -> str:
    module = Module(definition, HELPERS)
    if not module.name.isascii():
        raise GradsmithError(
            f"`{module.name}` cannot be emitted for Triton, which takes only ASCII names.\nRename the op."
        )

    def runner(variant: Variant) -> str:
        program, planned = variant.program, _plan(variant.program)
        functions = _kernel(module, planned.forward, 1, "forward"), _backward(module, program, planned)
        call = f"run(operands, {', '.join(functions)}, saved={planned.saved}, bits={len(planned.bits)})"
        # A compiler's stand-ins for tensors have no memory for a kernel to read.
        return formulas.runner(module, program, call, decorator="torch.compiler.disable")

    return module.text("for PyTorch on Triton", [module.function(runner), module.layer(emitting.LAYER)])


def _plan(program: Program) -> Plan:
    """Only an op's sole input is sure to have the result's shape, so only such an op saves bits."""
    inputs = frozenset(range(program.arity))
    options = frozenset(range(program.arity, len(program.graph.inputs) - len(program.noise)))
    return plan(program.graph, Usage(inputs, options, full=inputs if program.arity == 1 else frozenset()))


def _kernel(module: Module, graph: Graph, floats: int, role: str) -> str:
    """Defines the kernel of a graph, whose first `floats` outputs are no bits."""
    names = module.names(*text.RESERVED)
    parameters, values, body = [], [], text.flat_indexes("int64")
    for node in graph.inputs:
        name = text.fresh(names, node.attr)
        pointer, step = names.fresh(f"{name}_ptr"), names.fresh(f"{name}_step")
        load = f"tl.load({pointer} + index * {step}, inside).to(FLOAT)"
        parameters += [pointer] if node.is_condition else [pointer, step]
        body.append(f"{name} = {text.load_bit(pointer) if node.is_condition else load}")
        values.append(name)
    statements, results = text.listing(graph, values, names)
    pointers = [names.fresh("out_ptr" if index < floats else "bits_ptr") for index in range(len(results))]
    body += statements
    body += [f"tl.store({pointers[i]} + index, {results[i]}, inside)" for i in range(floats)]
    body += text.store_bits(pointers[floats:], results[floats:])
    parameters += [*pointers, "size", "FLOAT: tl.constexpr"]
    return module.define_function(f"{role}_kernel", parameters, body, "triton.jit")


def _backward(module: Module, program: Program, planned: Plan) -> str:
    """Defines `backward(stage, dy, *saved, *bits)`, which returns a gradient or None for each input."""
    backward, names = planned.backward, module.names("stage")
    given = [*backward.dys, *(program.graph.inputs[position] for position in planned.saved), *planned.bits]
    named = {node: names.fresh(node.attr) for node in given}
    parameters, body = ["stage", *named.values()], []
    for stage in backward.stages:
        kernel = _kernel(module, stage.graph, len(stage.sums), "backward")
        tensors = ", ".join(named[node] for node in stage.graph.inputs if not node.is_condition)
        bits = ", ".join(named[node] for node in stage.graph.inputs if node.is_condition)
        likes, terms = [like for _, like in stage.sums], [names.fresh(node.attr) for node, _ in stage.sums]
        arguments = f"{kernel}, [{tensors}], [{bits}], {likes}, rounds={len(backward.stages) == 1}"
        body.append(f"[{', '.join(terms)}] = stage({arguments})")
        for (node, _), term in zip(stage.sums, terms, strict=True):
            if named.setdefault(node, term) != term:
                body.append(f"{named[node]} = {named[node]} + {term}")
    gradients = ["None" if node is None else named[node] for node in backward.gradients[: program.arity]]
    return module.define_function("backward", parameters, [*body, f"return [{', '.join(gradients)}]"])
