"""How kernels reach the runs of a graph's reductions.

Runs that lie next to each other in memory are *rows*: one kernel reduces them while they are in the cache.
Any other reduction is a *statistic*: an earlier pass computes it, like a gradient that is summed by channel.
"""

import math
from typing import NamedTuple

from gradsmith.compiler.graph import Graph, Node, Runs, leaf, substitute, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import PRIMITIVES, REDUCTIONS
from gradsmith.compiler.simplify import lower
from gradsmith.kernels.layout import Frame

# A longer run would not stay in the cache, and would leave threads idle.
_LONGEST_ROW = 32_768
# Each kernel lowers these in its own way.
_ELEMENTWISE = {name for name, one in PRIMITIVES.items() if not (one.reduces or one.passes_through)}


class Row(NamedTuple):
    """Where rows lie: memory is cut into lines, and each line into groups. The last of each may be short."""

    line: int
    group: int


class Split(NamedTuple):
    """A graph as passes. Each takes the graph's inputs, and then every statistic of the passes before it."""

    # For each earlier pass: the graph of the values that it reduces, and each one's reduction.
    # With no reductions listed, the graph does them itself, and its outputs have the frame's shape.
    earlier: tuple[tuple[Graph, tuple[Node, ...]], ...]
    last: Graph


@per_graph
def runs_in(graph: Graph) -> tuple[Runs, ...]:
    return tuple(dict.fromkeys(node.attr for node in walk(graph.outputs) if node.op in REDUCTIONS))


def row_of(runs: Runs, frame: Frame) -> Row | None:
    """Where these runs lie in memory if they are rows, and None if they are a statistic."""
    axes = {axis + len(frame.shape) for axis in runs.axes}
    if axes != set(frame.order[-len(axes) :]):
        return None
    line = math.prod(frame.shape[axis] for axis in axes)
    if runs.group is None:
        return Row(line, line) if line <= _LONGEST_ROW else None
    group = min(runs.group, line)
    return Row(group if line % group == 0 or line == frame.size else line, group)


def collapsed(runs: Runs, frame: Frame) -> tuple[int, ...]:
    """The shape of a statistic."""
    return tuple(1 if axis in runs.axes else size for axis, size in enumerate(frame.shape, -len(frame.shape)))


def obstacle(graph: Graph, frame: Frame) -> str | None:
    """Why kernels cannot do the graph's reductions over this frame, if they cannot."""
    for runs in runs_in(graph):
        if row_of(runs, frame) is not None:
            continue
        if runs.group is not None:
            return "a reduction's groups do not lie along the axis that is fastest in memory"
        shape = collapsed(runs, frame)
        if frame.access(shape, frame.dense_strides(shape), "float32") is None:
            return "the axes that a reduction keeps are not next to each other in memory"
    return None


def split(graph: Graph, frame: Frame) -> Split:
    return _split(graph, frozenset(runs for runs in runs_in(graph) if row_of(runs, frame) is None))


def by_depth(roots: tuple[Node, ...], chosen: frozenset[Runs]) -> list[list[Node]]:
    """The reductions over `chosen` runs, in batches that each depend only on earlier batches."""
    depths: dict[Node, int] = {}
    batches: dict[int, list[Node]] = {}
    for node in walk(roots):
        depths[node] = max((depths[arg] for arg in node.args), default=0)
        if node.op in REDUCTIONS and node.attr in chosen:
            depths[node] += 1
            batches.setdefault(depths[node], []).append(node)
    return [batches[depth] for depth in sorted(batches)]


@per_graph
def _split(graph: Graph, apart: frozenset[Runs]) -> Split:
    if not apart:
        return Split((), graph)
    outputs = lower(graph, _ELEMENTWISE).outputs
    known: dict[Node, Node] = {}
    earlier = []
    for batch in by_depth(outputs, apart):
        values = substitute([node.args[0] for node in batch], known)
        earlier.append((Graph(graph.name, (*graph.inputs, *known.values()), values), tuple(batch)))
        known.update((node, leaf(node.op)) for node in batch)
    return Split(
        tuple(earlier), Graph(graph.name, (*graph.inputs, *known.values()), substitute(outputs, known))
    )
