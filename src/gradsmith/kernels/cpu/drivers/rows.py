"""The kernel of a graph whose reductions are over rows (`kernels/runs.py`). It visits memory once.

It takes a block of whole rows at a time, and works on it in buffers that stay in the cache. A sweep writes
what is to be reduced, *pooling* reduces each run of that to one value, another sweep does the arithmetic that
is the same for a whole run, and *repeating* spreads its result over the run for the next sweep.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from gradsmith.compiler.graph import Graph, Node, Runs, leaf, leaves_of, substitute, walk, where
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.kernels import runs as reaching
from gradsmith.kernels.cpu.code import Code, Int, Scalar
from gradsmith.kernels.cpu.drivers import pooling
from gradsmith.kernels.cpu.geometry import CACHE_LINE, Header, Sizing, extra_word, padded
from gradsmith.kernels.cpu.loops import Body, KernelKey
from gradsmith.kernels.cpu.streams import Slot
from gradsmith.kernels.cpu.sweep import SINGLE, Part, Sweep, Unit
from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Frame, Kind

# In elements. A few buffers of this size fit in the first-level cache.
_BLOCK = 1024


class _Evaluate(NamedTuple):
    """A sweep. Its inputs are the kernel's, or buffers. With `runs`, it has one element for each of those."""

    graph: Graph
    targets: Sequence[Node] | None  # buffers, or None for the kernel's outputs
    runs: Runs | None


class _Move(NamedTuple):
    """Pooling or repeating, by the name of its function in `pooling`."""

    kind: str
    source: Node
    target: Node
    runs: Runs


class _PoolInput(NamedTuple):
    """The pooling of one of the kernel's inputs, which is read in place if its runs are whole vectors.

    Otherwise a vector could reach past the input's end, so `copy` first puts the block in a padded buffer.
    """

    copy: _Evaluate
    move: _Move


class Rows:
    """The driver for rows: the steps that it runs on each block. A leaf stands for each buffer."""

    def __init__(self, graph: Graph, key: KernelKey):
        self._graph, self._key = graph, key
        self._runs, self._read = reaching.runs_in(graph), leaves_of(graph.outputs)
        self._steps: list[_Evaluate | _Move | _PoolInput] = []
        self._buffers: list[Node] = []
        self._pooled: dict[Node, Node] = {}
        self._repeated: dict[Node, Node] = {}
        singles = {node for node, slot in zip(graph.inputs, key.inputs, strict=True) if slot.kind in SINGLE}
        # What a node varies with: some runs, and None for the elements within them.
        self._varies: dict[Node, set[Runs | None]] = {}
        for node in walk(graph.outputs):
            if node.op == "leaf":
                self._varies[node] = set() if node in singles else {None}
            elif node.op in REDUCTIONS:
                self._varies[node] = {node.attr}
            else:
                self._varies[node] = set().union(*(self._varies[arg] for arg in node.args))
        for batch in reaching.by_depth(graph.outputs, frozenset(self._runs)):
            self._pool(batch)
        self._evaluate(graph.outputs, None)

    def sizing(self, frame: Frame) -> Sizing:
        rows = [row for runs in self._runs if (row := reaching.row_of(runs, frame))]
        unit = math.lcm(*(row.line for row in rows))
        # Whole vectors where that is cheap, since a ragged end is copied.
        unit = whole if (whole := math.lcm(unit, MAX_LANES)) <= 2 * _BLOCK else unit
        block = min(unit * max(1, _BLOCK // unit), frame.size)
        pitch = padded((block + MAX_LANES) * ITEM_SIZE[self._key.compute])
        words = (pitch, *(word for row in rows for word in row))
        return Sizing(frame.size, frame.size, block, pitch * len(self._buffers), words)

    def body(self, unit: Unit) -> Body:
        return partial(self._emit, unit)

    def _buffer(self) -> Node:
        self._buffers.append(leaf("buffer"))
        return self._buffers[-1]

    def _pool(self, batch: Sequence[Node]) -> None:
        slots = dict(zip(self._graph.inputs, self._key.inputs, strict=True))
        plain = {
            node for node, slot in slots.items() if (slot.kind, slot.dtype) == (Kind.FULL, self._key.compute)
        }
        poolings = {node: _pooling(node) for node in batch}
        sources = {operand: self._buffer() for kind, operand in poolings.values() if kind != "count"}
        if computed := {operand: buffer for operand, buffer in sources.items() if operand not in plain}:
            self._evaluate([*computed], [*computed.values()])
        for node, (kind, operand) in poolings.items():
            target = self._pooled[node] = self._buffer()
            move = _Move(kind, sources.get(operand, target), target, node.attr)
            if operand in plain:
                self._steps.append(
                    _PoolInput(_Evaluate(self._reading([operand], {}), [move.source], None), move)
                )
            else:
                self._steps.append(move)

    def _evaluate(self, roots: Sequence[Node], targets: Sequence[Node] | None) -> None:
        def runs_of(node: Node) -> Runs | None:
            return next(iter(self._varies[node])) if len(self._varies[node]) == 1 else None

        edge = walk(roots, lambda node: () if runs_of(node) else node.args)
        for runs in self._runs:
            missing = [node for node in edge if runs_of(node) == runs and node not in self._repeated]
            computed = {node: self._buffer() for node in missing if node not in self._pooled}
            # A condition travels as a float.
            floats = [where(node, 1, 0) if node.is_condition else node for node in computed]
            if computed:
                self._steps.append(_Evaluate(self._reading(floats, self._pooled), [*computed.values()], runs))
            for node in missing:
                buffer = self._buffer()
                self._steps.append(_Move("repeat", computed.get(node) or self._pooled[node], buffer, runs))
                self._repeated[node] = buffer > 0 if node.is_condition else buffer
        self._steps.append(_Evaluate(self._reading(roots, self._repeated), targets, None))

    def _reading(self, roots: Sequence[Node], buffers: dict[Node, Node]) -> Graph:
        outputs = substitute(roots, buffers)
        read = leaves_of(outputs)
        return Graph(
            self._graph.name,
            tuple(one for one in (*self._graph.inputs, *self._buffers) if one in read),
            outputs,
        )

    def _emit(
        self, unit: Unit, code: Code, part: Part, addresses: Sequence[Scalar], start: Scalar, stop: Scalar
    ) -> None:
        key, item = self._key, ITEM_SIZE[self._key.compute]
        pitch, *words = (
            code.int(code.word(part.geometry, extra_word(len(key.slots), i)))
            for i in range(1 + 2 * len(self._runs))
        )
        rows = {runs: words[2 * index : 2 * index + 2] for index, runs in enumerate(self._runs)}
        first = part.buffers(code)
        buffers = {node: first + pitch * index for index, node in enumerate(self._buffers)}
        given = dict(zip(self._graph.inputs, zip(key.inputs, addresses, strict=False), strict=True))
        function: Callable[[str, int | None], Code] = cache(partial(pooling.function, unit, key.compute))
        block = code.word(part.geometry, Header.GRANULE)
        counts: dict[Runs, Int] = {}

        def move(step: _Move, source: Scalar, size: Int) -> None:
            mover = function(step.kind, step.runs.group)
            moved = code.invoke(mover, source, buffers[step.target], size, *rows[step.runs])
            counts[step.runs] = code.int(moved)

        def evaluate(step: _Evaluate, begin: Int, end: Int) -> None:
            shift = 0 if step.runs else begin * item
            inside = {node: (Slot(Kind.FULL, key.compute), buffers[node] - shift) for node in buffers}
            operands = [
                given.get(node) or inside[node] for node in (*step.graph.inputs, *(step.targets or ()))
            ]
            if step.targets is None:
                operands += zip(key.outputs, addresses[len(key.inputs) :], strict=True)
            slots, places = zip(*operands, strict=True)
            # While the last sweep writes one block, the next block's inputs arrive.
            full = [pair for node, pair in given.items() if pair[0].kind is Kind.FULL and node in self._read]
            ahead = full if step.targets is None else []
            places += tuple(code.int(block) * ITEM_SIZE[slot.dtype] + address for slot, address in ahead)
            sweep = Sweep(unit, step.graph, key.compute, slots, ahead=[slot.dtype for slot, _ in ahead])
            if step.runs:
                sweep.run(code, part, places, 0, counts[step.runs])
            else:
                sweep.cover(code, part, places, begin, end)

        with code.each(start, stop, block) as begin:
            end = (begin + block).at_most(stop)
            for number, step in enumerate(self._steps):
                self._prefetch_outputs(code, addresses[len(key.inputs) :], begin, end, number)
                if isinstance(step, _Evaluate):
                    evaluate(step, begin, end)
                elif isinstance(step, _Move):
                    move(step, buffers[step.source], end - begin)
                else:
                    are_whole = pooling.are_whole(code, end - begin, *rows[step.move.runs])
                    with code.builder.if_then(code.builder.not_(are_whole)):
                        evaluate(step.copy, begin, end)
                    in_place = begin * item + given[step.copy.graph.inputs[0]][1]
                    move(step.move, code.choose(are_whole, in_place, buffers[step.move.source]), end - begin)

    def _prefetch_outputs(
        self, code: Code, addresses: Sequence[Scalar], begin: Int, end: Int, step: int
    ) -> None:
        """Asks for a share of the memory that the last step will write, before each of the other steps.

        Those work in the cache, and memory would otherwise be idle while they run.
        """
        shares = len(self._steps) - 1
        for slot, address in zip(self._key.outputs, addresses, strict=True):
            if slot.kind is Kind.FULL and step < shares:
                item = ITEM_SIZE[slot.dtype]
                first, lines = begin * item + address, (end - begin) * item // CACHE_LINE
                with code.each(lines * step // shares, lines * (step + 1) // shares) as line:
                    code.prefetch(first + line * CACHE_LINE)


def _pooling(reduction: Node) -> tuple[str, Node]:
    """The name of the function in `pooling` that does a reduction, and the values that it takes."""
    (operand,) = reduction.args
    if (reduction.op, operand.op) == ("amax", "abs"):
        return "size", operand.args[0]
    return "count" if reduction.op == "sum" and operand.attr == 1 else reduction.op, operand
