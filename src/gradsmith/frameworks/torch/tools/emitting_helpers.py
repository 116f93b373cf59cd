"""The helpers of a module emitted for PyTorch. gradsmith copies them as text, and never imports this."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np  # noqa: F401  (for a drop-in class)
import torch
from torch import Tensor

from gradsmith.frameworks.torch.portable import number, owned, rounded


class Operands:
    """A call's inputs and options as tensors, and the dtypes of its arithmetic and its result."""

    def __init__(self, inputs: list[Any], options: dict[str, Any]):
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
        self.compute = torch.float64 if torch.float64 in floats else torch.float32
        self.result = floats[0] if floats else torch.float32
        # A 0-d tensor on the CPU goes with any device.
        self.device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        for name, value in options.items():
            if isinstance(value, Tensor) and (value.dim() or value.requires_grad):
                raise ValueError(f"Option `{name}` must be a scalar that needs no gradient.")
        self.values = [self._tensor(value) for value in (*inputs, *options.values())]
        self.arity = len(inputs)

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor) and not value.is_complex():
            return value
        if isinstance(value, numbers.Real):
            return number(float(value), self.compute, self.device)
        if isinstance(value, torch.SymFloat | torch.SymInt):
            return number(value, self.compute, self.device)
        raise TypeError(f"Expected a real tensor or a number, and got {value!r}.")


def draw(operands: Operands, likes: Sequence[Sequence[int]]) -> None:
    """Adds uniform noise for each of `likes`, in the shape of the operands at those positions."""
    for like in likes:
        tensors = [operands.values[position].detach() for position in like]
        template = torch.broadcast_tensors(torch.empty((), device=operands.device), *tensors)[0]  # type: ignore[no-untyped-call]
        operands.values.append(
            torch.rand_like(template, dtype=operands.compute, memory_format=torch.contiguous_format)
        )


def run(
    operands: Operands, forward: Callable[..., Any], backward: Callable[..., Any], saved: Sequence[int]
) -> Any:
    """`forward` of the operands, with `backward` as its gradient, which reads the operands at `saved`."""
    compute, result, arity = operands.compute, operands.result, operands.arity
    scalar = partial(number, dtype=compute, device=operands.device)

    def value(*tensors: Tensor) -> tuple[Tensor, ...]:
        ys = [rounded(y, result) for y in forward(scalar, *(tensor.to(compute) for tensor in tensors))]
        return owned(ys, torch.broadcast_tensors(*tensors)[0].shape, tensors)  # type: ignore[no-untyped-call]

    def gradients(shapes: Any, dtypes: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
        found = backward(scalar, shapes, *(None if x is None else x.to(compute) for x in tensors))
        for position in range(arity):
            if found[position] is not None and dtypes[position].is_floating_point:
                gradient = rounded(found[position], dtypes[position])
                (found[position],) = owned([gradient], gradient.shape, [*tensors, *found[:position]])
            else:
                found[position] = None
        return tuple(found)

    return _WithRule.apply(value, gradients, saved, *operands.values)  # type: ignore[no-untyped-call]


def sum_to(term: Tensor, like: Tensor, *shapes: Sequence[int]) -> Tensor:
    """`term`, in the shape of `like`, summed to the shape that `shapes` broadcast to."""
    shape = shapes[0] if len(shapes) == 1 else torch.broadcast_shapes(*shapes)  # type: ignore[no-untyped-call]
    term = term if term.shape == like.shape else term.expand(like.shape).contiguous()
    return term if term.shape == shape else term.sum_to_size(shape)


def or_zeros(*dys: Tensor | None) -> list[Tensor]:
    """The gradients, with zeros for each result that is not used."""
    used = next(dy for dy in dys if dy is not None)
    return [torch.zeros_like(used) if dy is None else dy for dy in dys]


class _WithRule(torch.autograd.Function):
    """The Function that runs `value` forward, and `gradients` backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Any, gradients: Any, saved: Any, *tensors: Tensor) -> Any:
        return value(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, gradients, saved, *tensors = inputs
        ctx.gradients = partial(gradients, [x.shape for x in tensors], [x.dtype for x in tensors])
        ctx.count = len(tensors)
        ctx.set_materialize_grads(len(output) == 1)
        ctx.save_for_backward(*(tensors[position] for position in saved))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        is_used = any(dy is not None for dy in dys)
        found = _FirstOrder.apply(ctx.gradients, *dys, *ctx.saved_tensors) if is_used else ()  # type: ignore[no-untyped-call]
        return (None, None, None, *found, *[None] * (ctx.count - len(found)))


class _FirstOrder(torch.autograd.Function):
    """A backward that raises if it is differentiated. `once_differentiable` does not if `dy` is constant."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradients: Any, *tensors: Tensor) -> Any:
        return gradients(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        raise NotImplementedError("This op has first-order gradients only.")


def rounded_for_one_input(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype)


def sum_to_for_one_input(term: Tensor, like: Tensor, *shapes: Sequence[int]) -> Tensor:
    return term if term.shape == like.shape else term.expand(like.shape).contiguous()
