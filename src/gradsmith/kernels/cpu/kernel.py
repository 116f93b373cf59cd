"""Compiled kernels, made on demand and kept with their graphs."""

from collections.abc import Sequence

from llvmlite import ir

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.simplify import lower
from gradsmith.kernels.cpu import binding, expression, target
from gradsmith.kernels.cpu.drivers.rows import Rows
from gradsmith.kernels.cpu.drivers.scans import Tiles
from gradsmith.kernels.cpu.geometry import Geometry, Pool, Sizing
from gradsmith.kernels.cpu.loops import KernelKey, add_run
from gradsmith.kernels.cpu.streams import Slot
from gradsmith.kernels.cpu.sweep import Sweep, Unit
from gradsmith.kernels.layout import Access, Frame
from gradsmith.kernels.runs import runs_in

# Past this cost, compiling would take seconds.
COST_LIMIT = 2000
# The cost that every pass for a statistic is given. Cost decides the threads' shares, and so the order of
# a sum, which must be the same in forward and backward.
_COST_OF_A_STATISTIC = 10


class Kernel:
    """Machine code for one graph and key. `address` is that of `run`, for callers outside Python."""

    def __init__(self, graph: Graph, key: KernelKey):
        machine = target.host()
        self._loaded = target.load(build(graph, key, machine), machine)
        self.call = binding.builtin(self._loaded)
        self.address = self._loaded.address("run")


def build(graph: Graph, key: KernelKey, machine: target.Target) -> ir.Module:
    unit, driver = Unit(ir.Module(), machine), _driver(graph, key)
    body = (
        driver.body(unit)
        if driver
        else Sweep(unit, _lowered(graph), key.compute, key.slots, is_flat=True).cover
    )
    binding.add_entry(add_run(unit, key, body, has_buffers=bool(driver)), [slot.kind for slot in key.slots])
    return unit.module


def is_too_large(graph: Graph) -> bool:
    return _cost(graph) > COST_LIMIT


def prepare(
    graph: Graph,
    compute: str,
    frame: Frame,
    inputs: Sequence[Access],
    outputs: Sequence[Access],
    pool: Pool | None,
) -> tuple[Kernel, Geometry]:
    """The kernel for these operands of a frame that is not empty, and the geometry to call it with."""
    slots = [Slot(one.kind, one.dtype, at, one.statistic) for at, one in enumerate((*inputs, *outputs))]
    key = KernelKey(compute, tuple(slots[: len(inputs)]), tuple(slots[len(inputs) :]))
    driver = _driver(graph, key)
    sizing = driver.sizing(frame) if driver else Sizing(frame.size, frame.size)
    cost = _COST_OF_A_STATISTIC if outputs[0].statistic else _cost(graph)
    return _compiled(graph, key), Geometry(sizing, inputs, outputs, compute, cost, pool)


@per_graph
def _compiled(graph: Graph, key: KernelKey) -> Kernel:
    return Kernel(graph, key)


@per_graph
def _driver(graph: Graph, key: KernelKey) -> Rows | Tiles | None:
    if isinstance(graph, Scan):
        return Tiles(graph, key)
    return Rows(_lowered(graph), key) if runs_in(_lowered(graph)) else None


@per_graph
def _lowered(graph: Graph) -> Graph:
    """The graph in those primitives that have instructions."""
    return lower(graph, expression.INSTRUCTIONS)


@per_graph
def _cost(graph: Graph) -> int:
    """The work for each element, roughly in instructions."""
    if isinstance(graph, Scan):
        return _cost(graph.step) + (_cost(graph.history[0]) if graph.history else 0)
    return expression.cost(_lowered(graph).outputs)
