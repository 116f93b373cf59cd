"""The target "triton" of `gs.emit`: an op as a standalone module of Triton kernels for PyTorch.

One kernel has to serve every call, so it reads each operand as either a scalar or a dense tensor of the
result's shape. The module's helpers do all other broadcasting, and the sums.
"""

from functools import partial

from gradsmith.adapters.emitting import emitter, formulas
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.adapters.emitting.layers import layer
from gradsmith.compiler import stages
from gradsmith.compiler.differentiate import Backward, Stage
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.plan import plan
from gradsmith.compiler.program import Program
from gradsmith.compiler.source import Listing
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.tools import emitting
from gradsmith.kernels.gpu import text

_HELPERS = ("gradsmith.frameworks.torch.tools.gpu_emitting_helpers", *emitting.HELPERS)


@emitter
class TritonEmitter:
    target, rank, helpers = "triton", 2, _HELPERS

    def write(self, draft: Draft) -> str:
        if not draft.name.isascii():
            raise GradsmithError(
                f"`{draft.name}` cannot be emitted for Triton, which takes only ASCII names.\nRename the op."
            )
        draft.refuse_reductions("Triton", 'Choose the target "torch"')
        return draft.text("for PyTorch on Triton", [draft.function(_runner), layer(draft, emitting.LAYER)])


def _runner(draft: Draft, program: Program) -> str:
    usage = formulas.usage_of(program)
    # Only an op's sole input is sure to have the result's shape, so only such an op saves bits.
    usage = usage._replace(full=usage.wanted) if program.arity == 1 else usage
    planned, count = plan(program.graph, usage), len(program.graph.outputs)
    derived = formulas.backwards(program, usage) if count > 1 else {frozenset(): planned.backward}
    saved = formulas.saved_by(derived, program.graph)

    def print_stage(rounds: bool, stage: Stage, inputs: list[str]) -> Listing:
        kernel = _kernel(draft, stage.graph, len(stage.sums), "backward")
        bits = [name for name, node in zip(inputs, stage.graph.inputs, strict=True) if node.is_condition]
        tensors, likes = [name for name in inputs if name not in bits], [like for _, like in stage.sums]
        arguments = f"{kernel}, [{', '.join(tensors)}], [{', '.join(bits)}], {likes}"
        statement = f"parts = stage({arguments}, rounds={rounds})"
        return Listing([statement], [f"parts[{index}]" for index in range(len(likes))])

    forward = _kernel(draft, planned.forward, count, "forward")
    # `backward(stage, *dys, *saved, *bits)` returns a gradient or None for each input.
    names = draft.names("stage", "parts")
    dys = [names.fresh("dy") for _ in range(count)]
    read = [*(program.graph.inputs[i] for i in saved), *planned.bits]
    named = {node: names.fresh(node.attr) for node in read}

    def print_backward(one: Backward) -> list[str]:
        known = {**named, **dict(zip(one.dys, dys, strict=True))}
        statements, gradients = stages.listing(one, known, names, partial(print_stage, len(one.stages) == 1))
        return [*statements, f"return [{', '.join(gradients[: program.arity])}]"]

    body = formulas.by_unused(derived, dys, print_backward)
    backward = draft.define_function("backward", ["stage", *dys, *named.values()], body)
    call = f"run(operands, {forward}, {backward}, saved={saved}, results={count}, bits={len(planned.bits)})"
    # A compiler's stand-ins for tensors have no memory for a kernel to read.
    return formulas.runner(draft, program, call, decorator="torch.compiler.disable")


def _kernel(draft: Draft, graph: Graph, floats: int, role: str) -> str:
    """Defines the kernel of a graph, whose first `floats` outputs are no bits."""
    names = draft.names(*text.RESERVED)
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
    return draft.define_function(f"{role}_kernel", parameters, body, "triton.jit")
