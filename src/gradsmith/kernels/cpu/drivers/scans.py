"""The kernel of a scan. Threads take *tiles* of a step's elements, and run each tile through all of time.

A tile's states, and the inputs that all steps share, stay in small buffers. Time is cut into *chunks*. A scan
with a history, which is a backward, first runs the forward scan and keeps the states at the start of each
chunk. Then, from the last chunk to the first, it replays one chunk's states and runs its own steps on them.
So scratch memory grows with the square root of the length.

Sequences are read in place where a tile is contiguous in them, and otherwise staged a chunk at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from gradsmith.compiler.graph import Graph, Node, Scan, const, leaf, leaves_of
from gradsmith.compiler.simplify import lower
from gradsmith.kernels.cpu.code import Code, Int, Scalar, Variable
from gradsmith.kernels.cpu.drivers import staging
from gradsmith.kernels.cpu.expression import INSTRUCTIONS
from gradsmith.kernels.cpu.geometry import Sizing, extra_word
from gradsmith.kernels.cpu.loops import Body, KernelKey
from gradsmith.kernels.cpu.streams import Slot
from gradsmith.kernels.cpu.sweep import SINGLE, Part, Sweep, Unit
from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Frame, Kind

_WIDEST_TILE = 2048
# A chunk of one tile's history and staged sequences, which should stay in the second-level cache.
_CHUNK_BYTES = 192 * 1024
_LONGEST_SINGLE_CHUNK, _USUAL_CHUNK = 128, 64
# Staged sequences are touched twice more, so they aim at the first level, if that leaves a useful tile.
_STAGED_BYTES, _NARROW_TILE = 20 * 1024, _USUAL_CHUNK
# From this length, the elements between two steps are worth a tile of their own.
_SHORTEST_LINE = 128

# How a sweep reaches one operand.
_Reach = tuple[Slot, Scalar]


class Tiles:
    """The driver for a scan: what its kernel needs, whatever the shapes."""

    def __init__(self, scan: Scan, key: KernelKey):
        self.scan, self.key = scan, key
        self.inputs = dict(zip(scan.inputs, key.inputs, strict=True))
        # The forward scan whose states are replayed, and which state each leaf of the history stands for.
        self.earlier = scan.history[0] if scan.history else None
        self.past = dict(zip(scan.history[1], scan.history[0].outputs, strict=True)) if scan.history else {}
        self.replayed = self.earlier.states if self.earlier else ()
        kept = (Kind.SEQUENCE, Kind.UNREAD, *SINGLE)
        states = (*scan.states, *self.replayed)
        self.shared = [
            node for node, slot in self.inputs.items() if slot.kind not in kept and node not in states
        ]
        self.sequences = [slot for slot in key.slots if slot.kind is Kind.SEQUENCE]
        self.summed = [slot for slot in key.outputs[: scan.sequences] if slot.kind is not Kind.SEQUENCE]

    def sizing(self, frame: Frame) -> Sizing:
        time, item = len(frame.shape) + self.scan.axis, ITEM_SIZE[self.key.compute]
        steps = frame.shape[time]
        size = frame.size // steps
        inner = (
            math.prod(frame.shape[axis] for axis in frame.order[frame.order.index(time) + 1 :])
            if steps > 1
            else size
        )
        is_staged = inner < min(size, _SHORTEST_LINE)
        chunk = steps if steps <= _LONGEST_SINGLE_CHUNK else max(_USUAL_CHUNK, math.isqrt(steps) // 8 * 8)
        history, staged = len(self.replayed) * item, sum(ITEM_SIZE[slot.dtype] for slot in self.sequences)
        fixed = (len(self.shared) + len(self.scan.states)) * item + 8 * len(self.summed)
        column = fixed + history * (chunk + -(-steps // chunk)) + is_staged * staged * chunk
        # Several threads' buffers together stay below the size of one sequence.
        allowed = min(
            max(_STAGED_BYTES, _NARROW_TILE * column) if is_staged else _CHUNK_BYTES, frame.size * 2 // 4
        )
        width = max(MAX_LANES, min(_WIDEST_TILE, size, allowed // column) // MAX_LANES * MAX_LANES)
        # An odd number of cache lines, or the steps of one element would compete for one place in the cache.
        pitch = width + MAX_LANES // 2 if is_staged else MAX_LANES
        total = width * (column - is_staged * staged * chunk) + pitch * staged * chunk
        return Sizing(
            size,
            frame.size,
            MAX_LANES,
            total,
            (steps, inner, size if is_staged else inner, width, pitch, chunk),
        )

    def body(self, unit: Unit) -> Body:
        return lambda code, part, addresses, start, stop: _Driver(self, unit, code, part, addresses).run(
            start, stop
        )


class _Driver:
    """The code that runs one thread's tiles."""

    def __init__(self, tiles: Tiles, unit: Unit, code: Code, part: Part, addresses: Sequence[Scalar]):
        self._tiles, self._unit, self._code, self._part, self._addresses = tiles, unit, code, part, addresses
        self._scan, self._compute = tiles.scan, tiles.key.compute
        words = (code.int(code.word(part.geometry, extra_word(len(addresses), index))) for index in range(6))
        self._steps, self._inner, self._line, self._widest, self._pitch, self._chunk = words
        self._chunks = (self._steps - 1) // self._chunk + 1
        self._row = self._widest * ITEM_SIZE[self._compute]
        self._free = part.buffers(code)
        self._held = {node: self._take(self._row) for node in (*tiles.shared, *self._scan.states)}
        self._totals = {slot: self._take(self._widest * 8) for slot in tiles.summed}
        self._checkpoints = {state: self._take(self._row * self._chunks) for state in tiles.replayed}
        self._history = {state: self._take(self._row * self._chunk) for state in tiles.replayed}
        self._staged = {
            slot: self._take(self._pitch * self._chunk * ITEM_SIZE[slot.dtype]) for slot in tiles.sequences
        }
        self._mover: Callable[[int, bool], Code] = cache(partial(staging.function, unit))
        self._next_time = code.int(0)
        self._sweeps: dict[Graph, Sweep] = {}
        self._step = _reading(lower(self._scan.step, INSTRUCTIONS))
        self._replay = tiles.earlier and _reading(
            lower(Graph("replay", tiles.earlier.step.inputs, tiles.earlier.nexts), INSTRUCTIONS)
        )

    def run(self, start: Scalar, stop: Scalar) -> None:
        code, length = self._code, Variable(self._code, 0)
        with code.each(start, stop, length) as first:
            most = self._widest.at_most(code.int(stop) - first).at_most(self._line - first % self._line)
            # A ragged end is a tile of its own.
            width = code.int(code.choose(code.test(most, "<", MAX_LANES), most, most - most % MAX_LANES))
            length.set(width)
            self._first, self._width = first, width
            fits = code.test(first % self._inner + width, "<=", self._inner)
            self._is_in_place = code.builder.and_(fits, code.test(width, ">=", MAX_LANES))
            self._offset = first // self._inner * self._steps * self._inner + first % self._inner
            self._begin()
            self._keep_checkpoints()
            self._run_steps()
            self._end()

    def _take(self, size: Int) -> Int:
        taken, self._free = self._free, self._free + size
        return taken

    def _own(self, slot: Slot) -> _Reach:
        return slot, self._addresses[slot.operand or 0]

    def _buffer(self, address: Int, dtype: str | None = None, *, by_index: bool = False) -> _Reach:
        """A buffer as an operand. `by_index` is for a sweep that counts from the tile's first element."""
        dtype = dtype or self._compute
        return Slot(Kind.FULL, dtype), address - self._first * ITEM_SIZE[dtype] if by_index else address

    def _begin(self) -> None:
        """Fills the buffers. Totals start from -0, which changes no term, even a zero."""
        tiles = self._tiles
        targets = [*self._held.items(), *self._checkpoints.items()]
        values = [
            *(node if node in tiles.inputs else const(0.0) for node, _ in targets),
            *[const(-0.0)] * len(self._totals),
        ]
        graph = _reading(Graph("begin", self._scan.inputs, tuple(values)))
        operands = [self._own(tiles.inputs[node]) for node in graph.inputs]
        operands += [self._buffer(address, by_index=True) for _, address in targets]
        operands += [self._buffer(address, "float64", by_index=True) for address in self._totals.values()]
        self._copy(graph, self._compute, operands)

    def _end(self) -> None:
        """Writes the totals over time and the last states, summed to their shapes."""
        scan, outputs = self._scan, self._tiles.key.outputs
        sources = [self._buffer(address, "float64", by_index=True) for address in self._totals.values()]
        sources += [self._buffer(self._held[scan.states[index]], by_index=True) for index in scan.finals]
        leaves = tuple(leaf("value") for _ in sources)
        if sources:
            targets = map(self._own, (*self._totals, *outputs[scan.sequences :]))
            self._copy(Graph("end", leaves, leaves), "float64", [*sources, *targets])

    def _copy(self, graph: Graph, compute: str, operands: Sequence[_Reach]) -> None:
        slots, addresses = zip(*operands, strict=True)
        sweep = Sweep(self._unit, graph, compute, slots)
        sweep.cover(self._code, self._part, addresses, self._first, self._first + self._width)

    def _keep_checkpoints(self) -> None:
        if not self._replay:
            return
        with (
            self._code.each(0, self._chunks - 1) as chunk,
            self._staging(chunk, 1, self._replay.inputs, ()) as at,
        ):
            kept = {state: start + self._row * chunk for state, start in self._checkpoints.items()}
            with self._code.each(0, self._chunk) as step:
                # The first step reads this chunk's checkpoint. The others update the next one in place.
                now = {state: address + self._row * step.at_most(1) for state, address in kept.items()}
                self._replay_step(at, step, now, [address + self._row for address in kept.values()])

    def _run_steps(self) -> None:
        code, scan, tiles = self._code, self._scan, self._tiles
        read = (*self._step.inputs, *(self._replay.inputs if self._replay else ()))
        with code.each(0, self._chunks) as turn:
            chunk = self._chunks - 1 - turn if scan.is_reversed else turn
            count = self._length_of(chunk)

            def past(state: Node, step: Int) -> Int:
                checkpoint = self._checkpoints[state] + self._row * chunk
                return code.int(
                    code.choose(code.test(step, "==", 0), checkpoint, self._history[state] + self._row * step)
                )

            with self._staging(chunk, -1 if scan.is_reversed else 1, read, tiles.key.outputs) as at:
                if self._replay:
                    with code.each(0, count - 1) as step:
                        now = {state: past(state, step) for state in tiles.replayed}
                        following = [start + self._row * (step + 1) for start in self._history.values()]
                        self._replay_step(at, step, now, following)
                with code.each(0, count) as index:
                    step = count - 1 - index if scan.is_reversed else index
                    results = [
                        (Slot(Kind.TOTAL), self._totals[slot])
                        if slot in self._totals
                        else at(slot, step=step)
                        for slot in tiles.key.outputs[: scan.sequences]
                    ]
                    results += [self._buffer(self._held[state]) for state in scan.states]
                    states = {node: past(state, step) for node, state in tiles.past.items()}
                    # The replay has just read its own sequences.
                    fresh = [
                        slot for slot in self._read_by(self._step) if slot not in self._read_by(self._replay)
                    ]
                    fresh += [slot for slot in tiles.key.outputs if slot.kind is Kind.SEQUENCE]
                    ahead = [self._ahead(at, slot, step, -1 if scan.is_reversed else 1) for slot in fresh]
                    self._sweep(self._step, partial(at, step=step), states, results, ahead)

    def _ahead(self, at: Callable[..., _Reach], slot: Slot, step: Int, direction: int) -> _Reach:
        """What to prefetch during a step: the next step, or else a share of what will be staged next."""
        code, (reach, following) = self._code, at(slot, step + direction)
        next_tile = (self._first + self._width) * self._steps + step * self._width
        next_chunk = (self._first + step) * self._steps + self._next_time
        share = code.int(code.choose(code.test(self._chunks, "==", 1), next_tile, next_chunk))
        return reach, code.choose(
            self._is_in_place, following, share * ITEM_SIZE[slot.dtype] + self._own(slot)[1]
        )

    def _read_by(self, graph: Graph | None) -> list[Slot]:
        slots = (slot for node, slot in self._tiles.inputs.items() if graph and node in graph.inputs)
        return [slot for slot in slots if slot.kind is Kind.SEQUENCE]

    def _replay_step(
        self, at: Callable[..., _Reach], step: Int, states: dict[Node, Int], targets: Sequence[Int]
    ) -> None:
        assert self._replay
        ahead = [self._ahead(at, slot, step, 1) for slot in self._read_by(self._replay)]
        self._sweep(self._replay, partial(at, step=step), states, [*map(self._buffer, targets)], ahead)

    def _sweep(
        self,
        graph: Graph,
        at: Callable[[Slot], _Reach],
        states: dict[Node, Int],
        outputs: Sequence[_Reach],
        ahead: Sequence[_Reach],
    ) -> None:
        def reach(node: Node) -> _Reach:
            if node in states or node in self._held:
                return self._buffer(states[node] if node in states else self._held[node])
            slot = self._tiles.inputs[node]
            return at(slot) if slot.kind is Kind.SEQUENCE else self._own(slot)

        slots, addresses = zip(*map(reach, graph.inputs), *outputs, strict=True)
        if graph not in self._sweeps:
            self._sweeps[graph] = Sweep(
                self._unit, graph, self._compute, slots, ahead=[slot.dtype for slot, _ in ahead]
            )
        self._sweeps[graph].run(
            self._code, self._part, [*addresses, *(address for _, address in ahead)], 0, self._width
        )

    def _length_of(self, chunk: Int) -> Int:
        return self._chunk.at_most(self._steps - chunk * self._chunk)

    @contextmanager
    def _staging(
        self, chunk: Int, direction: int, read: Sequence[Node], written: Sequence[Slot]
    ) -> Iterator[Callable[..., _Reach]]:
        """Makes a chunk of the sequences reachable, through a function of a slot and a step."""
        code, time = self._code, chunk * self._chunk
        self._next_time = time + self._chunk * direction
        stride = code.int(code.choose(self._is_in_place, self._inner, self._pitch))
        starts = {
            slot: code.int(
                code.choose(
                    self._is_in_place,
                    (self._offset + time * self._inner) * ITEM_SIZE[slot.dtype] + self._own(slot)[1],
                    buffer,
                )
            )
            for slot, buffer in self._staged.items()
        }

        def move(slots: Sequence[Slot], to_buffer: bool) -> None:
            sizes = (
                self._first,
                self._width,
                time,
                self._length_of(chunk),
                self._steps,
                self._inner,
                self._pitch,
            )
            with code.builder.if_then(code.builder.not_(self._is_in_place)):
                for slot in (slot for slot in self._staged if slot in slots):
                    mover = self._mover(ITEM_SIZE[slot.dtype], to_buffer)
                    code.invoke(mover, self._own(slot)[1], self._staged[slot], *sizes)

        move([slot for node, slot in self._tiles.inputs.items() if node in read], True)
        yield lambda slot, step: self._buffer(
            starts[slot] + step * stride * ITEM_SIZE[slot.dtype], slot.dtype
        )
        move(written, False)


def _reading(graph: Graph) -> Graph:
    """The graph without the inputs that it does not read."""
    read = leaves_of(graph.outputs)
    return Graph(graph.name, tuple(node for node in graph.inputs if node in read), graph.outputs)
