"""The probe: a comparison of a new kernel with the portable path, before the user's data meets it.

The probe runs the very binary that later calls will, on a small grid. It is there to catch a wrong compiler,
driver or launch, whose errors are gross.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import bits
from gradsmith.frameworks.torch.fused.buffers import Allocation
from gradsmith.frameworks.torch.fused.gpu_launch import Queued
from gradsmith.frameworks.torch.tensors import DTYPES
from gradsmith.kernels.gpu import rows, text
from gradsmith.kernels.gpu.grid import AnyGrid
from gradsmith.kernels.gpu.scans import ScanGrid
from gradsmith.kernels.layout import Access, Frame, Kind
from gradsmith.runtime.scans.stepping import Stepper

if TYPE_CHECKING:
    from gradsmith.kernels.gpu.kernel import Start

_EDGES = (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -1e-40, 1e4, -1e4, math.inf, -math.inf, math.nan)
# Two builds of `exp` may differ in the last bit, and an op may magnify that, or put it through a step.
_SHARE_OF_OUTLIERS = 0.02


def mismatch(graph: Graph, grid: AnyGrid, start: "Start", device: torch.device) -> str | None:
    """How the kernel differs from the portable path on the sample `grid`, if it does."""
    queued = Queued(start, grid, [_allocation(access, grid) for access in grid.outputs], device)
    is_scan, is_exact = isinstance(graph, Scan), _is_exact(graph)
    random = np.random.default_rng(0)
    # Most functions are finite in (0, 1). One NaN hides a whole sum, so sums get a round without edges.
    has_sums = bool(grid.key.groups) or any(grid.partial_shape(access) for access in grid.outputs)
    for data in ("positive", *["signed"] * has_sums, "edges"):
        values = [_operand(access, grid, random, data, device) for access in grid.inputs]
        spread = [
            _spread(value, access, grid, device) for value, access in zip(values, grid.inputs, strict=True)
        ]
        expected = _expected(graph, grid, spread, device)
        for access, actual, terms in zip(grid.outputs, queued(values), expected, strict=True):
            must_equal = is_exact
            if is_scan and access.kind is Kind.FULL and terms.shape[1] > 1:
                terms, must_equal = terms.sum(1, dtype=torch.float64).to(terms.dtype), False
            wrong = _wrong(access, actual.cpu(), terms.cpu().flatten(), must_equal)
            if int(wrong.sum()) > (0 if must_equal else _SHARE_OF_OUTLIERS * len(wrong)):
                return f"{int(wrong.sum())} of {len(wrong)} values"
    return None


def _expected(graph: Graph, grid: AnyGrid, values: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Each output on the portable path, before any sum. A scan's have time as the second of three axes."""

    def shaped(*shape: int) -> list[Any]:
        return [value.view(shape) if isinstance(value, Tensor) else value for value in values]

    def evaluate(graph: Graph, given: Sequence[Any], *shape: int) -> list[Tensor]:
        results = portable.evaluate(graph, given, DTYPES[grid.key.compute], device)
        return [result.expand(shape) for result in results]

    if isinstance(grid, ScanGrid):
        assert isinstance(graph, Scan)
        outer, steps, inner = grid.shape
        history = graph.history and (graph.history[0].changed(axis=-2), graph.history[1])
        scan = graph.changed(axis=-2, history=history)
        stepper = Stepper(scan, lambda step, given: evaluate(step, given, outer, 1, inner))
        return stepper.run(shaped(outer, -1, inner), steps, lambda results: torch.cat(results, 1))
    if isinstance(grid, rows.RowGrid):
        return evaluate(rows.on_matrix(graph, grid.key.groups), shaped(*grid.shape), *grid.shape)
    return evaluate(graph, values, grid.size)


def _is_exact(graph: Graph) -> bool:
    """Whether both paths must give the same bits. torch 2.13's `sqrt` is not always correctly rounded."""
    return all(name != "sqrt" and PRIMITIVES[name].exact for name in text.operations(graph))


def _allocation(access: Access, grid: AnyGrid) -> Allocation:
    dtype = torch.uint8 if access.kind is Kind.BITS else DTYPES[access.dtype]
    return Allocation((grid.length(access),), (1,), dtype)


def _operand(
    access: Access, grid: AnyGrid, random: np.random.Generator, data: str, device: torch.device
) -> Tensor | float:
    if access.kind in (Kind.NUMBER, Kind.UNREAD):
        return random.uniform(0.1, 0.9)
    (length,), _, dtype = _allocation(access, grid)
    numbers: Any = (
        random.uniform(0.1, 0.9, length) if data == "positive" else 2 * random.standard_normal(length)
    )
    if access.kind is Kind.BITS:
        numbers = random.integers(256, size=length)
    elif access.kind in (Kind.FULL, Kind.SEQUENCE) and data == "edges":
        numbers[random.permutation(length)[: 4 * len(_EDGES)]] = 4 * _EDGES
    return torch.from_numpy(numbers).to(dtype).to(device)


def _spread(value: Any, access: Access, grid: AnyGrid, device: torch.device) -> Any:
    """An operand with an element for each of the result's."""
    if access.kind is Kind.BITS:
        return bits.unpack(value, Frame.like((grid.size,), None), device)
    if access.kind in (Kind.NUMBER, Kind.UNREAD, Kind.FULL, Kind.SEQUENCE):
        return value
    return value[torch.arange(grid.size, device=device) // access.inner % access.channels]


def _wrong(access: Access, actual: Tensor, terms: Tensor, is_exact: bool) -> Tensor:
    if access.kind is Kind.BITS:
        return bits.unpack(actual, Frame.like(terms.shape, None), actual.device) != terms
    tolerance = math.sqrt(torch.finfo(terms.dtype).eps)
    if access.kind in (Kind.FULL, Kind.SEQUENCE):
        expected = portable.rounded(terms, actual.dtype).double()
        if is_exact:
            flipped = (expected == 0) & (actual.signbit() != expected.signbit())
            return flipped | ~_near(actual.double(), expected, 0.0)
        allowed = (tolerance + torch.finfo(actual.dtype).eps) * (expected.abs() + 0.1)
        return ~_near(actual.double(), expected, allowed)
    by_channel = terms.double().reshape(-1, access.channels, access.inner)
    if access.statistic == "amax":
        largest = by_channel.amax((0, 2))
        return ~_near(actual.double(), largest, 0.0 if is_exact else tolerance * (largest.abs() + 0.1))
    expected, scale = by_channel.sum((0, 2)), (by_channel.abs() + 0.1).sum((0, 2))
    # Whether such a sum overflows depends on its order.
    in_range = scale < torch.finfo(terms.dtype).max
    return in_range & ~_near(actual.double(), expected, (tolerance if is_exact else 10 * tolerance) * scale)


def _near(actual: Tensor, expected: Tensor, allowed: Tensor | float) -> Tensor:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return same | (expected.isfinite() & ((actual - expected).abs() <= allowed))
