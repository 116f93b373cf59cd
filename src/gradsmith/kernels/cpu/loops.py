"""Builds a kernel's module: the vector loop, its threads and its tail.

The entry point is `int64 run(int64 *geometry, int64 threads, int64 *operands)`. An operand is an address, or
the bits of a double for a number; inputs come before outputs. It returns 0, or 1 if it ran out of memory.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from gradsmith.compiler.graph import Graph, walk
from gradsmith.kernels.cpu.code import WORD, Code, Scalar
from gradsmith.kernels.cpu.expression import cost, emit
from gradsmith.kernels.cpu.geometry import CACHE_LINE, Header
from gradsmith.kernels.cpu.storage import STORAGE
from gradsmith.kernels.cpu.streams import STREAMS, Operand, Span, fill_tile, finish_sums
from gradsmith.kernels.cpu.target import Target
from gradsmith.kernels.cpu.vector import I32, I64, Vec
from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Kind

_DENSE = (Kind.FULL, Kind.BITS)
_SINGLE = (Kind.NUMBER, Kind.SCALAR)
# Wide vectors hide latency, but a long graph spills them, and compiles slowly.
_COST_OF_A_LONG_GRAPH = 150


class KernelKey(NamedTuple):
    """All that a kernel is compiled for, besides its graph: the kind and dtype of each input, then output."""

    compute: str
    slots: tuple[tuple[Kind, str], ...]


def python_api(name: str) -> int:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    assert address is not None
    return address


class Loops:
    def __init__(self, graph: Graph, key: KernelKey, target: Target):
        self.module = ir.Module()
        self._graph, self._key, self._target = graph, key, target
        lanes = MAX_LANES * 4 // ITEM_SIZE[key.compute]
        self._lanes = lanes if cost(graph.outputs) < _COST_OF_A_LONG_GRAPH else lanes // 2
        self._sweep = self._build_sweep()
        self._worker = self._build_worker()
        self.run = self._build_run()

    def _operands(self, code: Code, geometry: Scalar, operands: Scalar, scratch: Scalar) -> list[Operand]:
        compute = self._key.compute
        return [
            Operand(code, slot, kind, dtype, compute, self._lanes, geometry, operands, scratch)
            for slot, (kind, dtype) in enumerate(self._key.slots)
        ]

    def _build_sweep(self) -> Code:
        """The loop. It covers whole vectors, or else one vector that is partly padding."""
        code = Code(self.module, self._target, "sweep", 6)
        geometry, addresses, scratch, part, start, stop = code.function.args
        operands = self._operands(code, geometry, addresses, scratch)
        graph, lanes, element = self._graph, self._lanes, STORAGE[self._key.compute]
        inputs = dict(zip(graph.inputs, operands, strict=False))
        span = Span(part, start, code.first_lanes(code.sub(stop, start), lanes))

        # What depends on scalars alone is computed once, in one lane.
        singles = {node: operand.single for node, operand in inputs.items() if operand.kind in _SINGLE}
        fixed = [node for node in walk(graph.outputs) if node.op != "const" and node.leaves <= singles.keys()]
        once = emit(code, fixed, singles, element, 1)
        given = {node: self._invariant(code, once[node], node.is_condition) for node in fixed}

        readers = {node: STREAMS[one.kind](one, span) for node, one in inputs.items() if node not in singles}
        writers = [STREAMS[operand.kind](operand, span) for operand in operands[len(inputs) :]]
        with code.loop(start, stop, lanes) as index:
            given.update({node: partial(reader.read, index) for node, reader in readers.items()})
            values = emit(code, graph.outputs, given, element, lanes, set(fixed))
            for writer, node in zip(writers, graph.outputs, strict=True):
                writer.write(index, values[node])
        code.finish()
        return code

    def _invariant(self, code: Code, single: Vec, is_condition: bool) -> Callable[[], Vec]:
        if not is_condition:
            return partial(code.spread, single, self._lanes)
        # LLVM would rebuild a repeated bit at every turn of the loop, so it travels as a float.
        element = STORAGE[self._key.compute]
        ones = code.vector(ir.Constant(ir.VectorType(element, 1), [1.0]))
        flags = code.spread(single.select(ones, 0), self._lanes)
        return lambda: flags > 0

    def _whole_vectors(self, code: Code, geometry: Scalar) -> Scalar:
        return code.mul(code.div(code.word(geometry, Header.SIZE), self._lanes), self._lanes)

    def _build_worker(self) -> Code:
        """What each thread runs. Parts do not depend on how many threads turn up, so sums are repeatable."""
        code = Code(self.module, self._target, "worker", 1)
        geometry, addresses, scratch, parts = (code.word(code.function.args[0], index) for index in range(4))
        number, team = (
            code.builder.sext(code.call(code.word(geometry, function), I32), I64)
            for function in (Header.THREAD_NUMBER, Header.TEAM_SIZE)
        )
        end = self._whole_vectors(code, geometry)
        length = code.mul(code.add(code.div(code.div(code.sub(end, 1), parts), MAX_LANES), 1), MAX_LANES)
        with code.loop(number, parts, team) as part:
            start = code.mul(part, length)
            code.invoke(
                self._sweep,
                geometry,
                addresses,
                scratch,
                part,
                start,
                code.smaller(code.add(start, length), end),
            )
        code.finish()
        return code

    def _build_run(self) -> Code:
        code = Code(self.module, self._target, "run", 3)
        geometry, threads, addresses = code.function.args
        parts = code.smaller(threads, code.word(geometry, Header.MOST_PARTS))
        arity = len(self._graph.inputs)
        tiled = [slot for slot, (kind, _) in enumerate(self._key.slots[:arity]) if kind is Kind.TILED]
        summed = [
            slot for slot, (kind, _) in enumerate(self._key.slots) if slot >= arity and kind not in _DENSE
        ]
        memory = self._allocate(code, geometry, parts) if tiled or summed else None
        scratch = (
            0
            if memory is None
            else code.mul(code.div(code.add(memory, CACHE_LINE - 1), CACHE_LINE), CACHE_LINE)
        )
        operands = self._operands(code, geometry, addresses, scratch)

        for slot in tiled:
            fill_tile(operands[slot])
        end = self._whole_vectors(code, geometry)
        with code.builder.if_else(code.test(parts, ">", 1)) as (parallel, serial):
            with parallel:
                job = code.buffer(4)
                for index, value in enumerate((geometry, addresses, scratch, parts)):
                    code.set_word(job, index, value)
                # The whole team, even for fewer parts: OpenMP restarts threads when its size changes.
                team = code.builder.trunc(threads, I32)
                code.call(
                    code.word(geometry, Header.PARALLEL),
                    ir.VoidType(),
                    self._worker.function,
                    job,
                    team,
                    I32(0),
                )
            with serial:
                code.invoke(self._sweep, geometry, addresses, scratch, 0, 0, end)
        with code.builder.if_then(code.test(end, "<", code.word(geometry, Header.SIZE))):
            self._tail(code, operands, end)
        for slot in summed:
            finish_sums(operands[slot], parts)
        if memory is not None:
            code.call(python_api("PyMem_RawFree"), ir.VoidType(), memory)
        code.finish()
        return code

    def _allocate(self, code: Code, geometry: Scalar, parts: Scalar) -> Scalar:
        size = code.add(
            code.word(geometry, Header.SHARED_BYTES), code.mul(parts, code.word(geometry, Header.PART_BYTES))
        )
        memory = code.call(python_api("PyMem_RawCalloc"), I64, code.add(size, CACHE_LINE), 1)
        with code.builder.if_then(code.test(memory, "==", 0), likely=False):
            code.finish(1)
        return memory

    def _tail(self, code: Code, operands: list[Operand], start: Scalar) -> None:
        """Runs the last, partial vector on padded copies, so that the same loop stays inside every buffer."""
        geometry, scratch = operands[0].geometry, operands[0].scratch
        size = code.word(geometry, Header.SIZE)
        left = code.sub(size, start)
        addresses = code.buffer(len(operands))
        copies_back = []
        for operand in operands:
            address = operand.address()
            if operand.kind in _DENSE:
                if operand.kind is Kind.BITS:
                    item, skipped, count = 1, code.div(start, 8), code.div(code.add(left, 7), 8)
                else:
                    item = ITEM_SIZE[operand.dtype]
                    skipped, count = code.mul(start, item), left
                padded, real = code.buffer(self._lanes * item // WORD), code.add(address, skipped)
                if operand.slot < len(self._graph.inputs):
                    code.store(padded, ir.Constant(ir.VectorType(ir.IntType(8 * item), self._lanes), None))
                    code.copy(padded, real, count, item)
                else:
                    copies_back.append((real, padded, count, item))
                address = code.sub(padded, skipped)
            code.set_word(addresses, operand.slot, address)
        code.invoke(self._sweep, geometry, addresses, scratch, 0, start, size)
        for copy in copies_back:
            code.copy(*copy)
