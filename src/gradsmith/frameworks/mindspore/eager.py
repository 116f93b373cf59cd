"""Runs tasks in PyNative mode."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from traceback import walk_stack
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, ops
from mindspore._c_expression import MixedPrecisionType
from mindspore.graph.api import _pynative_executor

from gradsmith.compiler.differentiate import Stage
from gradsmith.compiler.graph import Node
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import operators, portable
from gradsmith.frameworks.mindspore.fusing import Compiled
from gradsmith.frameworks.mindspore.refusals import Refusal
from gradsmith.frameworks.mindspore.tasks import NUMBER, Route, Task
from gradsmith.frameworks.mindspore.tensors import DTYPES

Step = Callable[[Sequence[Any]], Sequence[Tensor]]


@contextmanager
def _own_precision() -> Iterator[None]:
    """Inside a Cell's `to_float`, MindSpore would cast the inputs of every operator that we call."""
    _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, True)
    try:
        yield
    finally:
        _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)


def run(task: Task, values: Sequence[Any], arity: int) -> Sequence[Tensor]:
    """The task's outputs. Only the first `arity` values can have a gradient."""
    with _own_precision():
        if not _pynative_executor.requires_grad():
            return _step(task)(values)
        results = Gradsmith.apply(task, arity, *values)
    return results if isinstance(results, tuple) else (results,)


def refusing(option: Tensor, error: GradsmithError) -> Tensor:
    """The option, made to raise if backward is asked for its gradient, or for that of what it came from."""
    if isinstance(option, ms.Parameter) or not _pynative_executor.requires_grad():
        return option
    return Refusal.apply(option, str(error))


def is_recomputed() -> bool:
    """Whether a gradient is being recorded inside `ms.recompute`, or a Cell marked for it."""
    return bool(_pynative_executor.requires_grad()) and any(
        frame.f_globals.get("__name__") == "mindspore.common.recompute" for frame, _ in walk_stack(None)
    )


def gradients(route: Route, known: Mapping[Node, Any]) -> list[Tensor | None]:
    """Runs a backward so that it can itself be differentiated."""

    def run_stage(stage: Stage, values: list[Any]) -> list[Tensor]:
        task = route.stages[stage]
        results = run(task, values, len(values))
        shapes = [route.specs[node].shape for node, _ in stage.sums]
        return [operators.sum_to(result, shape) for result, shape in zip(results, shapes, strict=True)]

    with _own_precision():
        results = route.plan.backward.run(dict(known), run_stage)
        return [
            None if result is None else operators.rounded(result, DTYPES[spec.dtype])
            for result, spec in zip(results, route.task.inputs, strict=True)
        ]


class Gradsmith(ms._Function):  # type: ignore[misc]
    # A Cell with `bprop` would keep every input and the result until backward.
    @staticmethod
    def forward(ctx: Any, task: Task, arity: int, *values: Any) -> Any:
        needs = ctx.needs_input_grad[2 : 2 + arity]
        route = task.route(frozenset([position for position, needed in enumerate(needs) if needed]))
        results = _step(route.forward)(values)
        count = len(task.outputs)
        saved = {task.graph.inputs[position]: values[position] for position in route.plan.saved}
        saved.update(zip(route.plan.bits, results[count:], strict=True))
        tensors = {node: value for node, value in saved.items() if type(value) is not float}
        ctx.state = route, list(tensors), {node: saved[node] for node in saved if node not in tensors}
        # Any gradient will do for an option, to wake its `Refusal`.
        ctx.options = {i: values[i] for i in range(arity, len(values)) if ctx.needs_input_grad[2 + i]}
        ctx.save_for_backward(*tensors.values())
        return results[0] if count == 1 else tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        route, leaves, numbers = ctx.state
        tensors = zip((*route.plan.backward.dys, *leaves), (*dys, *ctx.saved_tensors), strict=True)
        results = gradients(route, {**numbers, **dict(tensors)})
        for position, option in ctx.options.items():
            results[position] = ops.zeros_like(option)
        return (None, None, *results)


def _step(task: Task) -> Step:
    if "step" not in task.cache:
        task.cache["step"] = Launch(task).run if task.fused else partial(_evaluate, task)
    step: Step = task.cache["step"]
    return step


def _evaluate(task: Task, values: Sequence[Any]) -> Sequence[Tensor]:
    compute = DTYPES[task.compute]
    tensors = [operators.number(repr(value), compute) if type(value) is float else value for value in values]
    return portable.function(task)(compute, DTYPES[task.outputs[0].dtype], *tensors)


class Launch:
    """Calls a task's kernel on the memory of tensors."""

    def __init__(self, task: Task):
        self._task, self._compiled = task, Compiled(task)
        self._tensors = [
            (position, spec.stored.shape, DTYPES[spec.stored.dtype])
            for position, spec in enumerate(task.inputs)
            if spec.dtype != NUMBER
        ]
        self._outputs = [(spec.stored.shape, DTYPES[spec.stored.dtype]) for spec in task.outputs]

    def run(self, values: Sequence[Any]) -> list[Tensor]:
        task, compiled = self._task, self._compiled
        # Allocations first: they queue behind the inputs, so that there is one wait for them all.
        outputs = [mint.empty(shape, dtype=dtype) for shape, dtype in self._outputs]
        arguments, held = list(values), []
        for position, shape, dtype in self._tensors:
            tensor = values[position]
            # A hook, or the `sens` of `GradOperation`, may have handed in anything.
            if tensor.shape != shape:
                fault = f"has the shape {tensor.shape}, where {shape} is due"
                raise self._error(position, fault, "Keep its shape in every hook, and in `sens`.")
            if position in compiled.expanded:
                tensor = ops.broadcast_to(ops.cast(tensor, DTYPES[task.compute]), task.shape)
            elif tensor.dtype != dtype:
                tensor = ops.cast(tensor, dtype)
            if not tensor.is_contiguous():
                tensor = tensor.contiguous()
            held.append(tensor)
            arguments[position] = tensor.data_ptr()
            if not arguments[position]:
                raise self._error(
                    position, "has no memory", "Call its `init_data()`, or restore its storage."
                )
        arguments += [output.data_ptr() for output in outputs]
        if compiled.kernel.call(compiled.geometry.address, 1, *arguments):
            raise MemoryError(f"no memory for the partial sums of `{task.graph.name}`")
        return outputs

    def _error(self, position: int, fault: str, fix: str) -> GradsmithError:
        graph = self._task.graph
        return GradsmithError(f"`{graph.inputs[position].attr}` of `{graph.name}` {fault}.\n{fix}")
