"""The portable path's autograd Function, which composes with every transform, mode and tensor subclass."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsmith.compiler.differentiate import Usage, differentiate, tangents
from gradsmith.compiler.graph import Scan
from gradsmith.compiler.plan import plan
from gradsmith.frameworks.torch import distributed, portable, private, scans, standard
from gradsmith.frameworks.torch.tensors import DTYPES, broadcast, name_of
from gradsmith.runtime import operands
from gradsmith.runtime.call import Task
from gradsmith.runtime.portable import Portable


def usage(wanted: Sequence[int], shapes: Sequence[Sequence[int]]) -> Usage:
    """The usage of a call, from ranks alone. Comparing sizes would tie a compiled graph to them."""
    return Usage(frozenset(wanted), scalar=frozenset(i for i, shape in enumerate(shapes) if len(shape) == 0))


def run(task: Task, values: Sequence[Any]) -> tuple[Tensor, ...]:
    tensors = [_as_tensor(task, value) for value in values]
    batched = [private.is_batched_gradient(tensor) for tensor in tensors]
    if any(batched) and torch.is_grad_enabled():
        # torch 2.13 silently drops the history that a custom Function gives to a batched gradient.
        plain = [
            private.unbatched(t) if is_batched else t for t, is_batched in zip(tensors, batched, strict=True)
        ]
        return tuple(map(private.batched, _run_batch(task, plain, [0 if b else None for b in batched])))
    results: tuple[Tensor, ...] = GradsmithPortable.apply(task, *tensors)  # type: ignore[no-untyped-call]
    return results


def _as_tensor(task: Task, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return portable.number(value, DTYPES[task.compute], task.place)
    # A sparse `dy`, as from an embedding, names a row once for each use. A rule has to see their sum.
    return value.to_dense() if value.is_sparse else distributed.summed(value)


def _movable(task: Task) -> int:
    """How many of the inputs may have a gradient. An op's options and noise come last, and may not."""
    return task.program.arity if task.graph is task.program.graph else len(task.graph.inputs)


def _check_moving(task: Task, positions: Iterable[int]) -> None:
    """Refuses an option that is differentiated. Under a transform, that shows only inside the Function."""
    for position in positions:
        if position >= _movable(task):
            raise operands.option_needs_gradient(task.program, position)


def _sum_to(tensor: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """The tensor, summed to the shapes' broadcast.

    `sum_to_size` alone asks whether each size is 1, which a compiler cannot say of one that depends on data.
    """
    shape = broadcast(shapes)
    if any(isinstance(size, torch.SymInt) for size in tensor.shape):
        padded = (1,) * (tensor.dim() - len(shape)) + shape
        ones = [axis for axis, size in enumerate(padded) if type(size) is int and size == 1]
        tensor = tensor.sum(ones, keepdim=True) if ones else tensor
        if tensor.shape == padded:
            return tensor.reshape(shape)
    return tensor.sum_to_size(shape)


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `portable.rounded`. That reads a float64's bits, which a batched gradient does not allow."""
    if tensor.dtype == torch.float64 and dtype.itemsize == 2 and private.is_batched_gradient(tensor):
        return private.batched(portable.rounded(private.unbatched(tensor), dtype))
    return portable.rounded(tensor, dtype)


def _run_batch(task: Task, tensors: Sequence[Tensor], batch_axes: Sequence[int | None]) -> tuple[Tensor, ...]:
    """Runs a batch of calls. To a graph a batch is one more axis, in front of all that broadcast."""
    rank = max(tensor.dim() - (axis is not None) for tensor, axis in zip(tensors, batch_axes, strict=True))
    aligned = [
        tensor
        if axis is None
        else tensor.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]
        for tensor, axis in zip(tensors, batch_axes, strict=True)
    ]
    return run(task, aligned)


class GradsmithPortable(torch.autograd.Function):
    """The Function that runs a task, and runs its derivatives through itself again."""

    @staticmethod
    def forward(task: Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        if isinstance(task.graph, Scan):
            return tuple(scans.evaluate(task, tensors))
        compute, dtype = DTYPES[task.compute], DTYPES[task.result]
        if private.is_recording_operators():
            # The recording holds no trace of this Function, and may be differentiated later.
            floats = [i for i, tensor in enumerate(tensors[: _movable(task)]) if tensor.is_floating_point()]
            results = standard.evaluate(task.graph, tensors, floats, compute, task.place)
        else:
            results = portable.evaluate(task.graph, tensors, compute, task.place)
        shape = broadcast([tensor.shape for tensor in tensors])
        rounded = [_rounded(distributed.spread(result, tensors), dtype) for result in results]
        return portable.owned(rounded, shape, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        task, *tensors = inputs
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        _check_moving(task, wanted)
        ctx.shapes, ctx.dtypes = [t.shape for t in tensors], [name_of(t.dtype) for t in tensors]
        ctx.task, ctx.usage = task, usage(wanted, ctx.shapes)
        ctx.plan = plan(task.graph, ctx.usage)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[position] for position in ctx.plan.saved))
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():
            from gradsmith.frameworks.torch.compiled import uncompiled

            return tuple(uncompiled(GradsmithPortable.backward, ctx, *dys))
        task, backward = ctx.task, ctx.plan.backward
        if unused := operands.unused(dys):
            backward = differentiate(task.graph, ctx.usage._replace(unused=unused))
        leaves = (*backward.dys, *(task.graph.inputs[position] for position in ctx.plan.saved))
        known = dict(zip(leaves, (*dys, *ctx.saved_tensors), strict=True))
        return (None, *PORTABLE.gradients(task, backward, known, ctx.shapes, ctx.dtypes))

    @staticmethod
    def jvp(ctx: Any, _: None, *directions: Tensor | None) -> tuple[Tensor, ...]:
        moving = {
            position: direction for position, direction in enumerate(directions) if direction is not None
        }
        task = ctx.task
        _check_moving(task, moving)
        tangent = task.derived(tangents(task.graph, tuple(moving)), task.result)
        return run(tangent, [*ctx.saved_tensors, *moving.values()])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], task: Task, *tensors: Tensor) -> tuple[Any, Any]:
        results = _run_batch(task, tensors, in_dims[1:])
        return results, (0,) * len(results)


PORTABLE = Portable(run, _sum_to, lambda tensor, dtype: _rounded(tensor, DTYPES[dtype]))
