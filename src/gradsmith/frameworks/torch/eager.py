"""The fast path, for plain tensors in plain eager mode: it follows the plan, on kernels where it can.

Every decision that depends only on dtypes, shapes and strides is made once, in a `Route`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from gradsmith.compiler.differentiate import Stage, Usage, differentiate
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.plan import Plan, plan
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks import operands
from gradsmith.frameworks.torch import bits, general, private, tensors
from gradsmith.frameworks.torch.steps import Output, Pass, Step
from gradsmith.kernels.layout import Frame
from gradsmith.language.config import kernels_enabled
from gradsmith.language.value import as_float

T = TypeVar("T")
# Shapes may never repeat, so what is kept by shape is bounded. Kernels are kept apart, and not by shape.
_KEPT = 256
DEVICES = ("cpu", "cuda")


def layout_key(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """What a route depends on, or None unless every value is a float or a plain tensor with memory."""
    key: list[Any] = [kernels_enabled()]
    for value in values:
        kind = type(value)
        if kind is float:
            key.append(None)
            continue
        if kind is not Tensor and kind is not Parameter:
            return None
        try:
            # No address: empty, meta, or an all-zero gradient. An error: sparse, nested, batched or wrapped.
            if not value.data_ptr() or value.is_neg():
                return None
            key += value.dtype, value.shape, value.stride(), value.device, value.requires_grad
        except RuntimeError:
            return None
    return tuple(key)


def _keep(cache: dict[Any, T], key: Any, value: T) -> T:
    if len(cache) >= _KEPT:
        cache.clear()
    cache[key] = value
    return value


def call(program: Program, values: tuple[Any, ...]) -> Tensor | None:
    """The result, or None if these values, noise included, are not for this path."""
    key = layout_key(values)
    if key is None:
        if int not in map(type, values):
            return None
        return call(program, tuple([as_float(value) if type(value) is int else value for value in values]))
    recording = torch.is_grad_enabled()
    routes = program.graph.cache.get(recording) or program.graph.cache.setdefault(recording, {})
    route = routes.get(key)
    if route is None:
        this = tensors.checked(program, values)
        if this.device.type not in DEVICES:
            return None
        route = _keep(routes, key, Route(this, this.wanted() if recording else []))
    if route.has_number_inputs:
        operands.warn_if_lost(program, values, route.result_name)
    result: Tensor = _apply(route, *values) if route.wanted else route.forward(values)[0]
    return result


def vjp(this: tensors.Call, wanted: Sequence[int], dy: Tensor) -> list[Tensor | None] | None:
    """The gradients, with no history, or None if these values are not for this path."""
    key, values = layout_key(this.values), this.values
    if key is None or this.device.type not in DEVICES:
        return None
    routes = this.program.graph.cache.setdefault("torch vjp", {})
    route = routes.get(key) or _keep(routes, key, Route(this, wanted, _plan_without_forward))
    with torch.no_grad():
        return route.backward([dy, *(values[position] for position in (*route.saved, *route.numbers))])


def _plan_without_forward(graph: Graph, usage: Usage) -> Plan:
    """With no forward to pack bits, backward reads the inputs themselves."""
    backward = differentiate(graph, usage)
    return Plan(graph, tuple(i for i, node in enumerate(graph.inputs) if backward.reads(node)), (), backward)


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
        self.has_number_inputs = any(type(value) is float for value in values[: this.program.arity])
        self.result_name = this.dtypes.result
        self.frame = Frame.like(shape, None if leader is None else leader.stride())
        self.plan = plan(graph, operands.usage(wanted, shapes, shape))
        self.task = general.Task(graph, this.compute, this.result, this.device)
        self.inputs = general.Inputs(shapes, [this.gradient_dtype(value) for value in values])
        self.first_pass = Pass(
            self.plan.forward, self.frame, [Output(shape, this.result)], this.compute, this.device
        )
        self.forward: Step = self._first_forward

        # Backward gets `dy`, the saved tensors, the bits and the numbers, in that order.
        self.saved = [position for position in self.plan.saved if type(values[position]) is not float]
        self.numbers = [position for position in self.plan.saved if type(values[position]) is float]
        self._leaves = [
            *self.plan.backward.dys,
            *(graph.inputs[position] for position in self.saved),
            *self.plan.bits,
            *(graph.inputs[position] for position in self.numbers),
        ]
        self._shapes = [
            shape,
            *(shapes[i] for i in self.saved),
            *[bits.shape_for(self.frame)] * len(self.plan.bits),
        ]
        self._backwards: dict[Any, Callable[[Sequence[Any]], list[Tensor | None]]] = {}
        self._steps: dict[Any, Step] = {}

    def _first_forward(self, values: Sequence[Any]) -> Sequence[Tensor]:
        self.forward = self.first_pass.step(values)
        return self.forward(values)

    def backward(self, values: Sequence[Any]) -> list[Tensor | None]:
        # A hook may have handed back anything, and backward may run in any mode.
        key = None if torch.is_grad_enabled() or not private.is_plain_mode() else layout_key(values)
        if key is None:
            return self._general_backward(values)
        backward = self._backwards.get(key) or _keep(self._backwards, key, self._new_backward(values))
        return backward(values)

    def _check_shapes(self, values: Sequence[Any]) -> None:
        for node, value, shape in zip(self._leaves, values, self._shapes, strict=False):
            if value.shape != shape:
                raise GradsmithError(
                    f"Backward of `{self.task.graph.name}` expected `{node.attr}` in the shape {shape}, and "
                    f"got {tuple(value.shape)}.\nA saved-tensor hook must keep shapes, and under "
                    f"checkpointing it must also keep the memory layout of the checkpoint's inputs."
                )

    def _general_backward(self, values: Sequence[Any]) -> list[Tensor | None]:
        self._check_shapes(values)
        device = self.task.device
        known = {
            node: bits.unpack(value, self.frame, device) if node.is_condition else value
            for node, value in zip(self._leaves, values, strict=True)
        }
        return general.gradients(self.task, self.plan.backward, known, self.inputs)

    def _new_backward(self, values: Sequence[Any]) -> Callable[[Sequence[Any]], list[Tensor | None]]:
        self._check_shapes(values)
        backward = self.plan.backward
        if any(isinstance(value, Tensor) and value.device != self.task.device for value in values):
            return self._general_backward
        if len(backward.stages) != 1:
            return self._staged_backward
        # The usual case, with nothing left to look up.
        (stage,) = backward.stages
        picks = [self._leaves.index(node) for node in stage.graph.inputs]
        filled = [node for node, _ in stage.sums]
        places = [None if node is None else filled.index(node) for node in backward.gradients]
        step = self.stage_pass(stage, self.frame).step([values[pick] for pick in picks])

        def single_stage(values: Sequence[Any]) -> list[Tensor | None]:
            results = step([values[pick] for pick in picks])
            return [None if place is None else results[place] for place in places]

        return single_stage

    def _staged_backward(self, values: Sequence[Any]) -> list[Tensor | None]:
        backward = self.plan.backward

        def run_stage(stage: Stage, values: list[Any]) -> Sequence[Tensor]:
            key = (stage, layout_key(values))
            step = self._steps.get(key)
            if step is None:
                shape = values[0].shape  # of the gradient that enters the stage
                frame = self.frame if stage is backward.stages[0] else Frame.like(shape, None)
                step = _keep(self._steps, key, self.stage_pass(stage, frame).step(values))
            return step(values)

        return self.inputs.rounded(backward.run(dict(zip(self._leaves, values, strict=True)), run_stage))

    def stage_pass(self, stage: Stage, frame: Frame) -> Pass:
        backward, compute = self.plan.backward, self.task.compute
        writers = Counter(node for other in backward.stages for node, _ in other.sums)
        final = dict(zip(backward.gradients, self.inputs.gradient_dtypes, strict=True))
        outputs = [
            # A gradient that one stage writes alone is rounded there.
            Output(self.inputs.shape_of(like), final.get(node, compute) if writers[node] == 1 else compute)
            for node, like in stage.sums
        ]
        return Pass(stage.graph, frame, outputs, compute, self.task.device)


class Gradsmith(torch.autograd.Function):
    # With `ctx` in forward: a Function with `setup_context` costs over twice as much a call.
    @staticmethod
    def forward(ctx: Any, route: Route, *values: Any) -> Tensor:
        result, *packed = route.forward(values)
        ctx.state = route, [values[position] for position in route.numbers]
        ctx.save_for_backward(*[values[position] for position in route.saved], *packed)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch.compiled import uncompiled

            return tuple(uncompiled(Gradsmith.backward, ctx, dy))
        route, numbers = ctx.state
        return (None, *route.backward((dy, *ctx.saved_tensors, *numbers)))


_apply = private.direct_apply(Gradsmith)
