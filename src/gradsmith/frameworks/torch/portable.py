"""The portable path: a graph as generated source in torch's own operators."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.frameworks.torch.dialect import DIALECT

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """C's fmod, in three steps, because torch 2.13's vectorised one gives NaN where a / b overflows."""
    step = number(2.0 ** (100 if a.dtype == torch.float32 else 900), a.dtype, a.device)
    for multiple in (b * step * step, b * step):
        # C's fmod(a, inf) is `a`, but Metal's is NaN.
        a = torch.where(multiple.isinf(), a, torch.fmod(a, multiple))
    return torch.where(b.isinf() & a.isfinite(), a, torch.fmod(a, b))


def reduced(
    kind: str, value: Tensor, axes: tuple[int, ...], group: int | None, frame: Sequence[Any]
) -> Tensor:
    """The sum or the amax of each run of `value`, in a graph whose inputs have the shapes `frame`."""
    if not axes:
        return value
    lengths = {
        axis: next(one[axis] for one in frame if len(one) >= -axis and one[axis] != 1) for axis in axes
    }
    if not value.dim() and group is None:
        return value * math.prod(lengths.values()) if kind == "sum" else value
    sizes = [*[1] * (-axes[0] - value.dim()), *value.shape]
    value = value.expand([lengths.get(axis, size) for axis, size in enumerate(sizes, -len(sizes))])
    if 0 in lengths.values():
        return value

    def over(value: Tensor, axes: tuple[int, ...]) -> Tensor:
        if kind == "amax":
            return value.amax(axes, keepdim=True)
        return value.sum(axes, keepdim=True, dtype=value.dtype if value.is_mps else torch.float64).to(
            value.dtype
        )

    axis, length = axes[0], lengths[axes[0]]
    if group is None or (type(length) is int and length <= group):
        return over(value, axes)
    if is_ragged := bool(length % group):
        padding = (0, 0) * (-1 - axis) + (0, -length % group)
        value = torch.nn.functional.pad(value, padding, value=0 if kind == "sum" else -math.inf)
    runs = value.reshape(*value.shape[:axis], value.shape[axis] // group, group, *value.shape[axis:][1:])
    # Batched gradients have no `flatten`, and no index that takes everything.
    repeated = over(runs, (axis,)).expand(runs.shape).reshape(value.shape)
    # This may be an op's result, and the caller could not modify a view.
    return repeated.narrow(axis, 0, length).clone() if is_ragged else repeated


def number(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not isinstance(value, float):
        # `torch.compile` keeps a symbolic number out of its guards only as a factor of a tensor.
        return torch.ones((), dtype=dtype, device=device) * value  # type: ignore[no-any-return]
    if value == 0 and math.copysign(1, value) < 0:
        # torch 2.13's compiler takes tensors full of 0.0 and of -0.0 for the same, and merges them.
        return -torch.zeros((), dtype=dtype, device=device)
    if dtype == torch.float32 and abs(value) > torch.finfo(dtype).max:
        value = math.copysign(math.inf if abs(value) >= _FLOAT32_OVERFLOW else torch.finfo(dtype).max, value)
    return torch.full((), value, dtype=dtype, device=device)


def evaluate(
    graph: Graph, values: Sequence[Any], compute: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """The outputs in the dtype `compute`. They are not broadcast, and may be the inputs themselves."""
    scalar = partial(number, dtype=compute, device=device)
    converted = [
        value if node.is_condition else value.to(compute) if isinstance(value, Tensor) else scalar(value)
        for node, value in zip(graph.inputs, values, strict=True)
    ]
    return _function(graph)(scalar, *converted)


@per_graph
def _function(graph: Graph) -> Callable[..., tuple[Tensor, ...]]:
    return source.function(graph, DIALECT, {"torch": torch, "fmod": fmod, "reduced": reduced}, ["number"])


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` in `dtype`, rounded once."""
    if value.dtype != torch.float64 or dtype.itemsize != 2:
        return value.to(dtype)
    # torch goes through float32, which can land on a tie between two halves. Cutting to 13 bits, with the
    # last set if any was lost, keeps the side of the tie and passes through float32 unchanged.
    exact, lost = value.detach(), (1 << 40) - 1
    bits = exact.view(torch.int64)
    odd = ((bits | ((bits & lost) + lost)) & ~lost).view(torch.float64)
    return (value - torch.where(exact.isfinite(), exact - odd, 0)).to(dtype)


def owned(results: Sequence[Tensor], shape: Sequence[int], inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """The results in the full shape, each in memory of its own, so that the caller may modify it."""
    finished: list[Tensor] = []
    for result in results:
        if result.shape != shape:
            result = result.expand(shape).clone(memory_format=torch.contiguous_format)
        elif any(result is other for other in (*inputs, *finished)):
            result = result.clone()
        finished.append(result)
    return tuple(finished)
