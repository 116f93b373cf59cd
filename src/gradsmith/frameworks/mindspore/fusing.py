"""Decides whether a call runs on fused CPU kernels, and compiles them."""

import math

import mindspore as ms

from gradsmith.frameworks.mindspore.tasks import DYNAMIC, Spec, Task, access
from gradsmith.frameworks.mindspore.tensors import Call
from gradsmith.kernels import cpu
from gradsmith.language.config import KERNELS_OFF


def why_not(this: Call, is_enabled: bool) -> str | None:
    """Why the call cannot be fused in any mode."""
    device = ms.get_context("device_target")
    if not is_enabled:
        return KERNELS_OFF
    if device != "CPU":
        return f"there are no kernels for MindSpore on {device}"
    if DYNAMIC in this.shape or any(DYNAMIC in spec.shape for spec in this.specs):
        return "a size is dynamic"
    if 0 in this.shape:
        return "the result is empty"
    route = this.task(fused=True).route(this.wanted)
    return next(
        filter(None, (cpu.why_not(task.graph) for task in (route.forward, *route.stages.values()))), None
    )


class Compiled:
    """A task's kernel. It runs on the calling thread: a second pool would fight MindSpore's own for cores."""

    def __init__(self, task: Task):
        from gradsmith.kernels.cpu.kernel import prepare

        whole = Spec(task.shape, task.compute)
        # The inputs that one flat pass cannot reach, which the caller has to expand to `whole`.
        self.expanded = [i for i, spec in enumerate(task.inputs) if access(spec, task.shape) is None]
        self.inputs = [whole if i in self.expanded else spec for i, spec in enumerate(task.inputs)]
        inputs, outputs = (
            [way for spec in specs if (way := access(spec, task.shape))]
            for specs in (self.inputs, task.outputs)
        )
        self.kernel, self.geometry = prepare(
            task.graph, task.compute, math.prod(task.shape), inputs, outputs, None
        )
