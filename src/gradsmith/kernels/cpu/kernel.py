"""Compiled kernels, made on demand and kept with their graphs."""

from collections.abc import Sequence

from llvmlite import ir

from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.simplify import lower
from gradsmith.kernels.cpu import binding, expression, target
from gradsmith.kernels.cpu.geometry import Geometry, Pool
from gradsmith.kernels.cpu.loops import KernelKey, Loops
from gradsmith.kernels.layout import Access

# Past this cost, compiling would take seconds.
COST_LIMIT = 2000


class Kernel:
    """Machine code for one graph and key. `address` is that of `run`, for callers outside Python."""

    def __init__(self, graph: Graph, key: KernelKey):
        machine = target.host()
        self._loaded = target.load(build(graph, key, machine), machine)
        self.call = binding.builtin(self._loaded)
        self.address = self._loaded.address("run")


def build(graph: Graph, key: KernelKey, machine: target.Target) -> ir.Module:
    loops = Loops(_lowered(graph)[0], key, machine)
    binding.add_entry(loops.run, [kind for kind, _ in key.slots])
    return loops.module


def is_too_large(graph: Graph) -> bool:
    return _lowered(graph)[1] > COST_LIMIT


def prepare(
    graph: Graph,
    compute: str,
    size: int,
    inputs: Sequence[Access],
    outputs: Sequence[Access],
    pool: Pool | None,
) -> tuple[Kernel, Geometry]:
    """The kernel for these operands of a result that is not empty, and the geometry to call it with."""
    key = KernelKey(compute, tuple((access.kind, access.dtype) for access in (*inputs, *outputs)))
    return _compiled(graph, key), Geometry(size, inputs, outputs, compute, _lowered(graph)[1], pool)


@per_graph
def _compiled(graph: Graph, key: KernelKey) -> Kernel:
    return Kernel(graph, key)


@per_graph
def _lowered(graph: Graph) -> tuple[Graph, int]:
    """The graph in the primitives that have instructions, and its cost for each element."""
    lowered = lower(graph, expression.INSTRUCTIONS)
    return lowered, expression.cost(lowered.outputs)
