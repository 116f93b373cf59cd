"""`torch.export`, `torch.jit.trace` and ONNX, whose graphs hold standard operators and no custom backward."""

import torch
from torch import Tensor

from gradsmith.compiler.differentiate import nonlinear_rule, tangents
from gradsmith.errors import warn
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.tensors import Call


def is_active() -> bool:
    return torch.compiler.is_exporting() or bool(torch.jit.is_tracing())  # type: ignore[no-untyped-call, attr-defined]


def call(this: Call) -> Tensor:
    """The value, minus a zero whose derivative in torch's operators is the rule's."""
    program, graph = this.program, this.program.graph
    tensors = {i: value for i, value in enumerate(this.values) if isinstance(value, Tensor)}
    fixed = [value.detach() if isinstance(value, Tensor) else value for value in this.values]
    (result,) = portable.evaluate(graph, fixed, this.compute, this.device)
    # An exported graph may be trained whatever its examples required. ONNX has no gradients.
    floats = [i for i, tensor in tensors.items() if i < program.arity and tensor.is_floating_point()]
    for position in [] if torch.onnx.is_in_onnx_export() else floats:
        culprit = nonlinear_rule(graph, frozenset({position}))
        if culprit is not None:
            warn(
                f"The rule of `{culprit}` is not linear in `dy`, so standard operators cannot express it. "
                f"In this exported graph, no gradient reaches `{program.label(position)}` of "
                f"`{program.name}`.\nUse the graph for inference, and train the original model."
            )
            continue
        x = tensors[position].to(this.compute)
        zero = torch.where(x.isfinite(), x - x.detach(), 0)
        (moved,) = portable.evaluate(tangents(graph, (position,)), [*fixed, zero], this.compute, this.device)
        # An infinite slope makes that zero a NaN. Subtracting +0 keeps even the sign of a zero result.
        moved = torch.where(moved.isnan(), 0, moved)
        result = result - (moved.detach() - moved)
    # Shapes stay out of Python, where a tracer would freeze them.
    result = torch.broadcast_tensors(result, *(fixed[i] for i in tensors))[0]  # type: ignore[no-untyped-call]
    finished: Tensor = result.to(this.result).clone()
    return finished
