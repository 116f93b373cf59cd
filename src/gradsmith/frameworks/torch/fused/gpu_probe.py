"""The probe: a comparison of a new kernel with the portable path, before the user's data meets it.

The probe runs the very binary that later calls will, on a small grid. It is there to catch a wrong compiler,
driver or launch, whose errors are gross.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph, walk
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.compiler.simplify import lower
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import bits
from gradsmith.frameworks.torch.fused.buffers import Allocation
from gradsmith.frameworks.torch.fused.gpu_launch import Queued
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.kernels.gpu.grid import Grid, KernelKey, sample
from gradsmith.kernels.gpu.text import DIALECT
from gradsmith.kernels.layout import Access, Frame, Kind

if TYPE_CHECKING:
    from gradsmith.kernels.gpu.kernel import Start

_EDGES = (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -1e-40, 1e4, -1e4, math.inf, -math.inf, math.nan)
# Two builds of `exp` may differ in the last bit, and an op may magnify that, or put it through a step.
_SHARE_OF_OUTLIERS = 0.02


def mismatch(graph: Graph, key: KernelKey, start: "Start", device: torch.device) -> str | None:
    """How the kernel differs from the portable path, if it does."""
    grid, compute = sample(key), DTYPES[key.compute]
    queued = Queued(start, grid, [_allocation(access, grid.size) for access in grid.outputs], device)
    is_exact = _is_exact(graph)
    random = np.random.default_rng(0)
    # Most functions are finite in (0, 1). One NaN hides a whole sum, so sums get a round without edges.
    has_sums = any(grid.partial_shape(access) for access in grid.outputs)
    for data in ("positive", *["signed"] * has_sums, "edges"):
        values = [_operand(access, grid.size, random, data, device) for access in grid.inputs]
        spread = [
            _spread(value, access, grid, device) for value, access in zip(values, grid.inputs, strict=True)
        ]
        expected = portable.evaluate(graph, spread, compute, device)
        for access, actual, terms in zip(grid.outputs, queued(values), expected, strict=True):
            wrong = _wrong(access, actual.cpu(), terms.cpu().expand(grid.size), is_exact)
            if int(wrong.sum()) > (0 if is_exact else _SHARE_OF_OUTLIERS * len(wrong)):
                return f"{int(wrong.sum())} of {len(wrong)} values"
    return None


def _is_exact(graph: Graph) -> bool:
    """torch 2.13's own `sqrt` is not always correctly rounded."""
    used = {node.op for node in walk(lower(graph, DIALECT.templates).outputs) if node.args}
    return "sqrt" not in used and all(PRIMITIVES[name].exact for name in used)


def _allocation(access: Access, size: int) -> Allocation:
    length = {Kind.FULL: size, Kind.BITS: -(-size // 8)}.get(access.kind, access.channels)
    return Allocation((length,), (1,), torch.uint8 if access.kind is Kind.BITS else DTYPES[access.dtype])


def _operand(
    access: Access, size: int, random: np.random.Generator, data: str, device: torch.device
) -> Tensor | float:
    if access.kind is Kind.NUMBER:
        return random.uniform(0.1, 0.9)
    (length,), _, dtype = _allocation(access, size)
    numbers: Any = (
        random.uniform(0.1, 0.9, length) if data == "positive" else 2 * random.standard_normal(length)
    )
    if access.kind is Kind.BITS:
        numbers = random.integers(256, size=length)
    elif access.kind is Kind.FULL and data == "edges":
        numbers[random.permutation(length)[: 4 * len(_EDGES)]] = 4 * _EDGES
    return torch.from_numpy(numbers).to(dtype).to(device)


def _spread(value: Any, access: Access, grid: Grid, device: torch.device) -> Any:
    """An operand with an element for each of the result's."""
    if access.kind is Kind.BITS:
        return bits.unpack(value, Frame.like((grid.size,), None), device)
    if access.kind in (Kind.NUMBER, Kind.FULL):
        return value
    return value[torch.arange(grid.size, device=device) // access.inner % access.channels]


def _wrong(access: Access, actual: Tensor, terms: Tensor, is_exact: bool) -> Tensor:
    if access.kind is Kind.BITS:
        return bits.unpack(actual, Frame.like(terms.shape, None), actual.device) != terms
    tolerance = math.sqrt(torch.finfo(terms.dtype).eps)
    if access.kind is Kind.FULL:
        expected = portable.rounded(terms, actual.dtype).double()
        if is_exact:
            flipped = (expected == 0) & (actual.signbit() != expected.signbit())
            return flipped | ~_near(actual.double(), expected, 0.0)
        allowed = (tolerance + torch.finfo(actual.dtype).eps) * (expected.abs() + 0.1)
        return ~_near(actual.double(), expected, allowed)
    by_channel = terms.double().reshape(-1, access.channels, access.inner)
    expected, scale = by_channel.sum((0, 2)), (by_channel.abs() + 0.1).sum((0, 2))
    # Whether such a sum overflows depends on its order.
    in_range = scale < torch.finfo(terms.dtype).max
    return in_range & ~_near(actual.double(), expected, (tolerance if is_exact else 10 * tolerance) * scale)


def _near(actual: Tensor, expected: Tensor, allowed: Tensor | float) -> Tensor:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return same | (expected.isfinite() & ((actual - expected).abs() <= allowed))
