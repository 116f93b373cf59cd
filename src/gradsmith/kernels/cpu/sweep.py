"""A sweep: the vector loop that evaluates an elementwise graph over a range of flat indexes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from gradsmith.compiler.graph import Graph, walk
from gradsmith.kernels.cpu.code import WORD, Code, Int, Scalar
from gradsmith.kernels.cpu.expression import cost, emit
from gradsmith.kernels.cpu.geometry import CACHE_LINE, Header
from gradsmith.kernels.cpu.storage import STORAGE
from gradsmith.kernels.cpu.streams import STREAMS, Operand, Slot, Span
from gradsmith.kernels.cpu.target import Target
from gradsmith.kernels.cpu.vector import Vec
from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Kind

SINGLE = (Kind.NUMBER, Kind.SCALAR)
# Wide vectors hide latency, but a long graph spills them, and compiles slowly.
_COST_OF_A_LONG_GRAPH = 150
# Without mask registers, LLVM packs and unpacks every combined condition that spans several registers.
_MUCH_LOGIC, _LANES_OF_LOGIC = 4, 8


class Unit(NamedTuple):
    """The module that a kernel is built in."""

    module: ir.Module
    target: Target

    def function(self, name: str, parameters: int) -> Code:
        return Code(self.module, self.target, self.module.get_unique_name(name), parameters)


class Part(NamedTuple):
    """What every function of a kernel is told about the stretch of work that its thread is doing."""

    geometry: Scalar
    scratch: Scalar
    number: Scalar

    def buffers(self, code: Code) -> Int:
        """The address of the part's own buffers."""
        own: Int = code.int(self.number) * code.word(self.geometry, Header.PART_BYTES)
        return code.int(own + self.scratch + code.word(self.geometry, Header.SHARED_BYTES))


class Sweep:
    """The compiled loop of one graph. `slots` describes each input of the graph, and then each output."""

    def __init__(
        self,
        unit: Unit,
        graph: Graph,
        compute: str,
        slots: Sequence[Slot],
        *,
        is_flat: bool = False,
        ahead: Sequence[str] = (),
    ):
        """`is_flat` promises that only the very last range may end in the middle of a vector.

        `ahead` has the dtypes of further addresses, after those of `slots`. The loop prefetches from these
        for a later sweep, whose jump in memory the processor could not foresee.
        """
        self._graph, self._compute, self._slots = graph, compute, slots
        self._is_flat, self._ahead = is_flat, ahead
        # A statistic's order of additions must not depend on what else the graph computes.
        is_statistic = any(slot.statistic for slot in slots)
        is_long = is_statistic or cost(graph.outputs) >= _COST_OF_A_LONG_GRAPH
        self._lanes = MAX_LANES * 4 // ITEM_SIZE[compute] // (2 if is_long else 1)
        logic = sum(node.op in ("and", "or") and bool(node.leaves) for node in walk(graph.outputs))
        if logic >= _MUCH_LOGIC and not (is_statistic or unit.target.has("avx512f")):
            self._lanes = _LANES_OF_LOGIC
        self._code = self._build(unit.function("sweep", 6))

    def run(self, code: Code, part: Part, addresses: Sequence[Scalar], start: Scalar, stop: Scalar) -> None:
        """Calls the loop. It covers whole vectors, or else one vector that is partly padding."""
        table = code.buffer(len(addresses))
        for position, address in enumerate(addresses):
            code.set_word(table, position, address)
        code.invoke(self._code, *part, table, start, stop)

    def cover(self, code: Code, part: Part, addresses: Sequence[Scalar], start: Scalar, stop: Scalar) -> None:
        """Covers any range. The last, partial vector runs on padded copies, to stay inside every buffer."""
        left = code.rem(code.sub(stop, start), self._lanes)
        end = code.sub(stop, left)
        self.run(code, part, addresses, start, end)
        with code.builder.if_then(code.test(left, ">", 0)):
            addresses, copies_back = list(addresses), []
            for position, slot in enumerate(self._slots):
                if slot.kind is Kind.BITS:
                    item, skipped, count = 1, code.div(end, 8), code.div(code.add(left, 7), 8)
                elif slot.kind is Kind.FULL and slot.operand is not None:
                    item = ITEM_SIZE[slot.dtype]
                    skipped, count = code.mul(end, item), left
                else:
                    continue
                padded, real = code.buffer(self._lanes * item // WORD), code.add(addresses[position], skipped)
                if position < len(self._graph.inputs):
                    code.store(padded, ir.Constant(ir.VectorType(ir.IntType(8 * item), self._lanes), None))
                    code.copy(padded, real, count, item)
                else:
                    copies_back.append((real, padded, count, item))
                addresses[position] = code.sub(padded, skipped)
            self.run(code, part, addresses, end, stop)
            for copy in copies_back:
                code.copy(*copy)

    def _build(self, code: Code) -> Code:
        geometry, scratch, number, table, start, stop = code.function.args
        graph, lanes, element = self._graph, self._lanes, STORAGE[self._compute]
        operands = [
            Operand(code, slot, self._compute, lanes, geometry, code.word(table, position), scratch)
            for position, slot in enumerate(self._slots)
        ]
        inputs = dict(zip(graph.inputs, operands, strict=False))
        span = Span(number, start, code.first_lanes(code.sub(stop, start), lanes), self._is_flat)

        # What depends on scalars alone is computed once, in one lane.
        singles = {node: operand.single for node, operand in inputs.items() if operand.slot.kind in SINGLE}
        fixed = [node for node in walk(graph.outputs) if node.op != "const" and node.leaves <= singles.keys()]
        once = emit(code, fixed, singles, element, 1)
        given = {node: self._invariant(code, once[node], node.is_condition) for node in fixed}

        readers = {
            node: STREAMS[one.slot.kind](one, span) for node, one in inputs.items() if node not in singles
        }
        writers = [STREAMS[operand.slot.kind](operand, span) for operand in operands[len(inputs) :]]
        ahead = [
            (code.word(table, at), ITEM_SIZE[dtype]) for at, dtype in enumerate(self._ahead, len(operands))
        ]
        with code.loop(start, stop, lanes) as index:
            for address, item in ahead:
                for offset in range(0, lanes * item, CACHE_LINE):
                    code.prefetch(code.add(code.element(address, index, item), offset))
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
        ones = code.vector(ir.Constant(ir.VectorType(STORAGE[self._compute], 1), [1.0]))
        flags = code.spread(single.select(ones, 0), self._lanes)
        return lambda: flags > 0
