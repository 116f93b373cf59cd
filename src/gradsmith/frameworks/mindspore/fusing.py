"""Fused CPU kernels on MindSpore's tensors: whether a call gets them, and their steps in PyNative mode."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, ops

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import operators
from gradsmith.frameworks.mindspore.tensors import DTYPES, stored
from gradsmith.kernels import cpu
from gradsmith.language.config import KERNELS_OFF
from gradsmith.runtime.backend import Fused
from gradsmith.runtime.call import Call
from gradsmith.runtime.operands import DYNAMIC
from gradsmith.runtime.route import NUMBER, Pass, Route, Spec
from gradsmith.runtime.schedule import Expand, Loop, Reduce, Runner


def pass_of(call: Call, number: str = NUMBER) -> Pass:
    """The call's forward, once integers have become floats. Numbers count as of the dtype `number`."""
    operands = zip(call.shapes, call.names, call.gradient_dtypes, strict=True)
    specs = [Spec(shape, dtype if name else number) for shape, name, dtype in operands]
    return Pass.over(call.program.graph, call.dtypes.compute, specs, call.dtypes.result)


def why_not(call: Call, is_enabled: bool) -> str | None:
    """Why the call cannot be fused in any mode."""
    device = ms.get_context("device_target")
    if not is_enabled:
        return KERNELS_OFF
    if device != "CPU":
        return f"there are no kernels for MindSpore on {device}"
    if any(DYNAMIC in shape for shape in call.shapes):
        return "a size is dynamic"
    if 0 in call.shape:
        return "the result is empty"
    if reason := cpu.failure(call.program.graph):
        return reason
    route = Route(pass_of(call), call.tensor_inputs, call.gradient_dtypes, with_bits=True)
    return next(
        filter(
            None, (cpu.why_not(one.graph) or one.obstacle for one in (route.forward, *route.stages.values()))
        ),
        None,
    )


def compiled(loop: Loop) -> tuple[Any, Any]:
    """The kernel and its geometry. It runs on the calling thread: a second pool would fight MindSpore's."""
    from gradsmith.kernels.cpu.kernel import prepare

    return prepare(loop.work.graph, loop.work.compute, loop.work.frame, loop.reads, loop.writes, None)


class _Steps(Fused):
    def loop(self, step: Loop) -> Runner:
        work, (kernel, geometry) = step.work, compiled(step)
        tensors = [
            (i, DTYPES[stored(spec).dtype]) for i, spec in enumerate(work.inputs) if spec.dtype != NUMBER
        ]
        allocations = [(spec.shape, DTYPES[spec.dtype]) for spec in map(stored, work.outputs)]

        def run(values: Sequence[Any]) -> list[Tensor]:
            # Allocations first: they queue behind the inputs, so that there is one wait for them all.
            outputs = [mint.empty(shape, dtype=dtype) for shape, dtype in allocations]
            arguments, held = list(values), []
            for position, dtype in tensors:
                # A hook, or the `sens` of `GradOperation`, may have changed the dtype.
                tensor = (
                    values[position] if values[position].dtype == dtype else ops.cast(values[position], dtype)
                )
                held.append(tensor if tensor.is_contiguous() else tensor.contiguous())
                arguments[position] = held[-1].data_ptr()
                if not arguments[position]:
                    raise GradsmithError(
                        f"{work.label(position)} has no memory.\n"
                        f"Call its `init_data()`, or restore its storage."
                    )
            arguments += [output.data_ptr() for output in outputs]
            if kernel.call(geometry.address, 1, *arguments):
                raise MemoryError(f"no memory for the partial sums of `{work.graph.name}`")
            return outputs

        return run

    def expand(self, step: Expand) -> Runner:
        shape, dtype = step.target.shape, DTYPES[step.target.dtype]
        return lambda values: [ops.broadcast_to(ops.cast(values[0], dtype), shape)]

    def reduce(self, step: Reduce) -> Runner:
        shape, dtype = step.target.shape, DTYPES[step.target.dtype]
        return lambda values: [operators.rounded(operators.sum_to(values[0], shape), dtype)]


STEPS = _Steps()
