"""The general path: one autograd Function that composes with every transform, mode and tensor subclass.

It runs any graph. Its backward and its tangents are graphs too, which it runs through itself, so derivatives
of every order come from our rules and never from torch's.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsmith.compiler.differentiate import Backward, Stage, Usage, tangents
from gradsmith.compiler.graph import Graph, Node
from gradsmith.compiler.plan import plan
from gradsmith.compiler.program import Program
from gradsmith.frameworks.torch import distributed, portable, private, standard
from gradsmith.frameworks.torch.tensors import Call, broadcast
from gradsmith.runtime import operands


@dataclass(frozen=True)
class Task:
    graph: Graph
    compute: torch.dtype
    result: torch.dtype
    device: torch.device
    program: Program | None = None  # where the graph is an op's own, and not one of its derivatives

    def check_moving(self, positions: Iterable[int]) -> None:
        """A tangent, or a gradient from outside a `vmap`, shows on an option only once it gets here."""
        for position in positions:
            if self.program is not None and position >= self.program.arity:
                raise operands.option_needs_gradient(self.program, position)


@dataclass(frozen=True)
class Inputs:
    """What backward needs to know of the inputs, whether or not it keeps them."""

    shapes: Sequence[Sequence[int]]
    gradient_dtypes: Sequence[torch.dtype]

    def shape_of(self, positions: Sequence[int]) -> tuple[int, ...]:
        return broadcast([self.shapes[position] for position in positions])

    def rounded(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        pairs = zip(gradients, self.gradient_dtypes, strict=True)
        return [None if gradient is None else portable.rounded(gradient, dtype) for gradient, dtype in pairs]


def usage(wanted: Sequence[int], shapes: Sequence[Sequence[int]]) -> Usage:
    """From ranks alone: comparing sizes would tie a compiled graph to them."""
    return Usage(frozenset(wanted), scalar=frozenset(i for i, shape in enumerate(shapes) if len(shape) == 0))


def call(this: Call) -> Tensor:
    task = Task(this.program.graph, this.compute, this.result, this.device, this.program)
    return run(task, this.values)[0]


def run(task: Task, values: Sequence[Any]) -> tuple[Tensor, ...]:
    tensors = [
        distributed.summed(v) if isinstance(v, Tensor) else portable.number(v, task.compute, task.device)
        for v in values
    ]
    batched = [private.is_batched_gradient(tensor) for tensor in tensors]
    if any(batched) and torch.is_grad_enabled():
        # torch 2.13 silently drops the history that a custom Function gives to a batched gradient.
        plain = [
            private.unbatched(t) if is_batched else t for t, is_batched in zip(tensors, batched, strict=True)
        ]
        return tuple(map(private.batched, _run_batch(task, plain, [0 if b else None for b in batched])))
    results: tuple[Tensor, ...] = GradsmithPortable.apply(task, *tensors)  # type: ignore[no-untyped-call]
    return results


def gradients(
    task: Task, backward: Backward, known: Mapping[Node, Any], inputs: Inputs
) -> list[Tensor | None]:
    """Runs a backward so that it can itself be differentiated."""

    def run_stage(stage: Stage, values: list[Any]) -> list[Tensor]:
        results = run(Task(stage.graph, task.compute, task.compute, task.device), values)
        return [_sum_to(r, inputs.shape_of(like)) for r, (_, like) in zip(results, stage.sums, strict=True)]

    # A sparse `dy`, as from an embedding, names a row once for each use. A rule has to see their sum.
    dense = {dy: known[dy].to_dense() for dy in backward.dys if known[dy].is_sparse}
    return inputs.rounded(backward.run({**known, **dense}, run_stage))


def _sum_to(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`sum_to_size` asks whether each size is 1, which a compiler cannot say of one that depends on data."""
    if any(isinstance(size, torch.SymInt) for size in tensor.shape):
        padded = (1,) * (tensor.dim() - len(shape)) + shape
        ones = [axis for axis, size in enumerate(padded) if type(size) is int and size == 1]
        tensor = tensor.sum(ones, keepdim=True) if ones else tensor
        if tensor.shape == padded:
            return tensor.reshape(shape)
    return tensor.sum_to_size(shape)


def _run_batch(task: Task, tensors: Sequence[Tensor], batch_axes: Sequence[int | None]) -> tuple[Tensor, ...]:
    """To an elementwise graph a batch is just one more axis, in front of all that broadcast."""
    rank = max(tensor.dim() - (axis is not None) for tensor, axis in zip(tensors, batch_axes, strict=True))
    aligned = [
        tensor
        if axis is None
        else tensor.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]
        for tensor, axis in zip(tensors, batch_axes, strict=True)
    ]
    return run(task, aligned)


class GradsmithPortable(torch.autograd.Function):
    @staticmethod
    def forward(task: Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        if private.is_recording_operators():
            # The recording holds no trace of this Function, and may be differentiated later.
            inputs = tensors if task.program is None else tensors[: task.program.arity]
            floats = [position for position, tensor in enumerate(inputs) if tensor.is_floating_point()]
            results = standard.evaluate(task.graph, tensors, floats, task.compute, task.device)
        else:
            results = portable.evaluate(task.graph, tensors, task.compute, task.device)
        shape = broadcast([tensor.shape for tensor in tensors])
        rounded = [portable.rounded(distributed.spread(result, tensors), task.result) for result in results]
        return portable.owned(rounded, shape, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        task, *tensors = inputs
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        task.check_moving(wanted)
        ctx.inputs = Inputs([tensor.shape for tensor in tensors], [tensor.dtype for tensor in tensors])
        ctx.task, ctx.plan = task, plan(task.graph, usage(wanted, ctx.inputs.shapes))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[position] for position in ctx.plan.saved))
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch.compiled import uncompiled

            return tuple(uncompiled(GradsmithPortable.backward, ctx, *dys))
        task, backward = ctx.task, ctx.plan.backward
        given = next((dy for dy in dys if dy is not None), None)
        if given is None:
            return (None,) * (1 + len(task.graph.inputs))
        known = {
            task.graph.inputs[i]: tensor for i, tensor in zip(ctx.plan.saved, ctx.saved_tensors, strict=True)
        }
        known.update(
            (node, torch.zeros_like(given) if dy is None else dy)
            for node, dy in zip(backward.dys, dys, strict=True)
        )
        return (None, *gradients(task, backward, known, ctx.inputs))

    @staticmethod
    def jvp(ctx: Any, _: None, *directions: Tensor | None) -> tuple[Tensor, ...]:
        moving = {
            position: direction for position, direction in enumerate(directions) if direction is not None
        }
        task = ctx.task
        task.check_moving(moving)
        tangent = Task(tangents(task.graph, tuple(moving)), task.compute, task.result, task.device)
        return run(tangent, [*ctx.saved_tensors, *moving.values()])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], task: Task, *tensors: Tensor) -> tuple[Any, Any]:
        results = _run_batch(task, tensors, in_dims[1:])
        return results, (0,) * len(results)
