"""The path for `torch.export`, `torch.jit.trace`, ONNX and `torch.func.functionalize`.

None of them takes a custom backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.differentiate import why_no_slope
from gradsmith.compiler.graph import Graph, Node, apply, rewrite, where
from gradsmith.compiler.program import Program
from gradsmith.compiler.simplify import lower
from gradsmith.errors import warn
from gradsmith.frameworks.torch import portable, private, standard, tensors
from gradsmith.runtime.call import Call


def is_active() -> bool:
    return torch.compiler.is_exporting() or tensors.is_jit_tracing() or private.is_functionalizing()


def run(call: Call, values: Sequence[Any]) -> list[Tensor]:
    program, graph, compute = call.program, call.program.graph, tensors.DTYPES[call.dtypes.compute]
    given = {i: value for i, value in enumerate(values) if isinstance(value, Tensor)}
    if torch.onnx.is_in_onnx_export():
        # ONNX has no gradients.
        results = portable.evaluate(_for_onnx(graph), values, compute, call.place)
    else:
        # An exported graph may be trained whatever its examples required.
        floats = [i for i, tensor in given.items() if i < program.arity and tensor.is_floating_point()]
        _warn_of_lost_gradients(program, floats)
        results = standard.evaluate(graph, values, floats, compute, call.place)
    finished, nodes = [], lower(graph).outputs
    for index, (result, value) in enumerate(zip(results, nodes, strict=True)):
        unread = [one for i, one in given.items() if program.reduces or graph.inputs[i] not in value.leaves]
        if unread or not value.args or value in nodes[:index]:
            # Shapes stay out of Python, where a tracer would freeze them.
            result = torch.broadcast_tensors(result, *unread)[0].clone()  # type: ignore[no-untyped-call]
        finished.append(result.to(tensors.DTYPES[call.dtypes.result]))
    return finished


def _for_onnx(graph: Graph) -> Graph:
    """The graph without the four primitives that ONNX lacks.

    torch's exporters refuse them, or lose every digit near zero.
    """

    def replaced(node: Node) -> Node:
        match node.op, node.args:
            case "trunc", (x,):
                return where(x < 0, apply("ceil", x), apply("floor", x))
            case "erfc", (x,):
                return 1 - apply("erf", x)
            case "expm1", (x,):
                half = apply("tanh", x / 2)
                return where(abs(x) < 0.5, half * 2 / (1 - half), apply("exp", x) - 1)
            case "log1p", (x,):
                # The quotient makes up for what the sum has rounded away.
                total = x + 1
                near_zero = where(apply("eq", total, 1), x, apply("log", total) * (x / (total - 1)))
                return where(abs(x) < 0.5, near_zero, apply("log", total))
        return node

    return Graph(graph.name, graph.inputs, rewrite(lower(graph).outputs, replaced))


def _warn_of_lost_gradients(program: Program, positions: list[int]) -> None:
    for position in positions if not standard.is_native(program.graph) else ():
        if (cause := why_no_slope(program.graph, frozenset({position}))) is not None:
            warn(
                f"{cause}, so standard operators cannot express it. "
                f"Here, the gradient of `{program.label(position)}` of `{program.name}` will be NaN.\n"
                f"Use the exported graph for inference, and train the original model."
            )
