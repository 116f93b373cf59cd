"""Every decision about a call that depends only on dtypes, shapes and strides, made once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler.differentiate import Stage, Usage
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.plan import Plan, plan
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import general, private, tensors
from gradsmith.frameworks.torch.fused import bits
from gradsmith.frameworks.torch.fused.guards import layout_key, picker
from gradsmith.frameworks.torch.fused.steps import Output, Pass, Step
from gradsmith.kernels.layout import Frame
from gradsmith.language.config import kernels_enabled
from gradsmith.runtime import operands
from gradsmith.runtime.caches import keep

# `dy`, the saved tensors, the bits and the numbers -> a gradient for each value, then None for the route.
Backward = Callable[[tuple[Any, ...]], tuple[Tensor | None, ...]]


class Route:
    """It holds no tensor, so it keeps none alive."""

    def __init__(
        self, this: tensors.Call, wanted: Sequence[int], plan: Callable[[Graph, Usage], Plan] = plan
    ):
        graph, values = this.program.graph, this.values
        shapes = [tensors.shape_of(value) for value in values]
        shape = tensors.broadcast(shapes)
        leader = next((v for v, own in zip(values, shapes, strict=True) if own == shape and shape), None)
        self.wanted = bool(wanted)
        self.kernels = kernels_enabled()
        self.result_name = this.dtypes.result
        self.number_inputs = [i for i in range(this.program.arity) if type(values[i]) is float]
        self.frame = Frame.like(shape, None if leader is None else leader.stride())
        self.plan = plan(graph, operands.usage(wanted, shapes, shape))
        self.task = general.Task(graph, this.compute, this.result, this.device)
        self.inputs = general.Inputs(shapes, [this.gradient_dtype(value) for value in values])
        self.first_pass = self._pass(self.plan.forward, self.frame, [Output(shape, this.result)])
        self.forward: Step = self._first_forward

        saved = [position for position in self.plan.saved if type(values[position]) is not float]
        numbers = [position for position in self.plan.saved if type(values[position]) is float]
        # From the values, followed by forward's outputs.
        self.to_save = picker([*saved, *(len(values) + 1 + bit for bit in range(len(self.plan.bits)))])
        self.numbers = picker(numbers)
        self._leaves = [
            *self.plan.backward.dys,
            *(graph.inputs[position] for position in saved),
            *self.plan.bits,
            *(graph.inputs[position] for position in numbers),
        ]
        self._shapes = [
            shape,
            *(shapes[i] for i in saved),
            *[bits.shape_for(self.frame)] * len(self.plan.bits),
        ]
        self._backwards: dict[Any, Backward] = {}
        self._steps: dict[Any, Step] = {}
        self._latest: tuple[Callable[..., bool], object, Backward] = (
            private.never,
            None,
            self._general_backward,
        )

    def _pass(self, graph: Graph, frame: Frame, outputs: Sequence[Output]) -> Pass:
        return Pass(graph, frame, outputs, self.task.compute, self.task.device, self.kernels)

    def _first_forward(self, values: Sequence[Any]) -> Sequence[Tensor]:
        self.forward = self.first_pass.step(values)
        return self.forward(values)

    def backward_for(self, given: tuple[Tensor, ...], numbers: tuple[float, ...]) -> Backward:
        """A hook may have handed back anything, and backward may run in any mode."""
        if torch.is_grad_enabled() or not private.is_plain_mode():
            return self._general_backward
        are_alike, kernels, backward = self._latest
        if are_alike(*given) and kernels is kernels_enabled():
            return backward
        values = given + numbers
        if (key := layout_key(values)) is None:
            return self._general_backward
        backward = self._backwards.get(key) or keep(self._backwards, key, self._new_backward(values))
        self._latest = private.tensor_guard(given), kernels_enabled(), backward
        return backward

    def _check_shapes(self, values: Sequence[Any]) -> None:
        for node, value, shape in zip(self._leaves, values, self._shapes, strict=False):
            if value.shape != shape:
                raise GradsmithError(
                    f"Backward of `{self.task.graph.name}` expected `{node.attr}` in the shape {shape}, and "
                    f"got {tuple(value.shape)}.\nA saved-tensor hook must keep shapes, and under "
                    f"checkpointing it must also keep the memory layout of the checkpoint's inputs."
                )

    def _general_backward(self, values: Sequence[Any]) -> tuple[Tensor | None, ...]:
        self._check_shapes(values)
        device = self.task.device
        known = {
            node: bits.unpack(value, self.frame, device) if node.is_condition else value
            for node, value in zip(self._leaves, values, strict=True)
        }
        return (*general.gradients(self.task, self.plan.backward, known, self.inputs), None)

    def _new_backward(self, values: tuple[Any, ...]) -> Backward:
        self._check_shapes(values)
        backward, device = self.plan.backward, self.task.device
        # As in torch's own operators, a 0-d tensor on the CPU goes with any device.
        if any(isinstance(v, Tensor) and v.device != device and (v.dim() or not v.is_cpu) for v in values):
            return self._general_backward
        if len(backward.stages) != 1:
            return self._staged_backward
        # The usual case, with nothing left to look up.
        (stage,) = backward.stages
        filled = [node for node, _ in stage.sums]
        pick = picker([self._leaves.index(node) for node in stage.graph.inputs])
        place = picker(
            [len(filled) if node is None else filled.index(node) for node in (*backward.gradients, None)]
        )
        work = self.stage_pass(stage, self.frame)
        if self._passes_dy_on(work, values[0]):
            return lambda values: place((values[0], None))
        step = work.step(pick(values))
        return lambda values: place((*step(pick(values)), None))

    def _passes_dy_on(self, work: Pass, dy: Tensor) -> bool:
        """Whether the one gradient is `dy` itself. torch's own addition hands it on without a copy too."""
        return work.graph.outputs == self.plan.backward.dys and work.outputs[0] == (dy.shape, dy.dtype)

    def _staged_backward(self, values: Sequence[Any]) -> tuple[Tensor | None, ...]:
        backward = self.plan.backward

        def run_stage(stage: Stage, values: list[Any]) -> Sequence[Tensor]:
            key = (stage, layout_key(values))
            step = self._steps.get(key)
            if step is None:
                shape = values[0].shape  # of the gradient that enters the stage
                frame = self.frame if stage is backward.stages[0] else Frame.like(shape, None)
                step = keep(self._steps, key, self.stage_pass(stage, frame).step(values))
            return step(values)

        gradients = backward.run(dict(zip(self._leaves, values, strict=True)), run_stage)
        return (*self.inputs.rounded(gradients), None)

    def stage_pass(self, stage: Stage, frame: Frame) -> Pass:
        outputs = []
        for node, like in stage.sums:
            position = self.plan.backward.finished_by(node)
            dtype = self.task.compute if position is None else self.inputs.gradient_dtypes[position]
            outputs.append(Output(self.inputs.shape_of(like), dtype))
        return self._pass(stage.graph, frame, outputs)
