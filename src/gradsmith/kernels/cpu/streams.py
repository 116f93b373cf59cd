"""Code that reads or writes one operand, a vector at a time. There is a class for each kind of access.

A stream is made before the loop. Inside it, `read` or `write` is emitted once, and moves the stream on.
"""

import math
from typing import NamedTuple

from llvmlite import ir

from gradsmith.kernels.cpu.code import Code, Scalar, Variable
from gradsmith.kernels.cpu.geometry import SUM_LANES, Field, Header, word_of
from gradsmith.kernels.cpu.storage import STORAGE, narrow, widen
from gradsmith.kernels.cpu.vector import F64, Vec
from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Kind


class Slot(NamedTuple):
    """All that a sweep is compiled for, about one of its operands."""

    kind: Kind
    dtype: str = ""
    operand: int | None = None  # its position among the kernel's. None for a padded buffer in scratch memory
    statistic: str = ""  # as in `Access`


class Operand(NamedTuple):
    """One operand, as the function under construction sees it."""

    code: Code
    slot: Slot
    compute: str
    lanes: int
    geometry: Scalar
    address: Scalar
    scratch: Scalar

    @property
    def neutral(self) -> float:
        return -math.inf if self.slot.statistic == "amax" else 0

    def combined(self, a: Vec, b: Vec) -> Vec:
        return ((a < b) | (b != b)).select(b, a) if self.slot.statistic == "amax" else a + b

    def gathered(self, address: Scalar, lanes: int) -> Vec:
        """Partial results, which are float64."""
        return self._coded(self.code.load_vector(address, F64, lanes))

    def gather(self, address: Scalar, value: Vec) -> None:
        total = self.combined(self.gathered(address, value.lanes), value.to(F64))
        self.code.store(address, self._coded(total).value)

    def _coded(self, value: Vec) -> Vec:
        """A value to or from its form in scratch memory, whose first zeros must mean the neutral value."""
        return (
            (value.as_integer() ^ value.constant(self.neutral).as_integer()).as_float()
            if self.neutral
            else value
        )

    def field(self, field: Field) -> Scalar:
        return self.code.word(self.geometry, word_of(self.slot.operand or 0, field))

    def shared(self) -> Scalar:
        return self.code.add(self.scratch, self.field(Field.SHARED_OFFSET))

    def partial_sums(self, part: Scalar) -> Scalar:
        code = self.code
        first = code.add(self.scratch, code.word(self.geometry, Header.SHARED_BYTES))
        own = code.add(first, code.mul(part, code.word(self.geometry, Header.PART_BYTES)))
        return code.add(own, self.field(Field.PART_OFFSET))

    def load(self, address: Scalar, index: Scalar, lanes: int) -> Vec:
        raw = self.code.load_vector(
            self.code.element(address, index, ITEM_SIZE[self.slot.dtype]), STORAGE[self.slot.dtype], lanes
        )
        return widen(raw, self.slot.dtype, self.compute)

    def store(self, address: Scalar, index: Scalar, value: Vec) -> None:
        self.code.store(
            self.code.element(address, index, ITEM_SIZE[self.slot.dtype]),
            narrow(value, self.slot.dtype).value,
        )

    def single(self) -> Vec:
        """A number or a scalar, in one lane."""
        if self.slot.kind is Kind.NUMBER:
            number = self.code.splat(self.code.builder.bitcast(self.address, F64), 1)
            return widen(number, "float64", self.compute)
        return self.load(self.address, 0, 1)


class Span(NamedTuple):
    """The stretch of the result that one call of the loop covers."""

    part: Scalar
    start: Scalar
    real: Vec  # the lanes that are not padding
    is_flat: bool  # whether padding only ever follows the very last element


class Full:
    """The stream of an operand that has an element for each of the result's."""

    def __init__(self, operand: Operand, span: Span):
        self._operand = operand
        self._address = operand.address

    def read(self, index: Scalar) -> Vec:
        return self._operand.load(self._address, index, self._operand.lanes)

    def write(self, index: Scalar, value: Vec) -> None:
        self._operand.store(self._address, index, value)


class Total(Full):
    """The stream of a scan's sum over time, to which each step adds in float64."""

    def write(self, index: Scalar, value: Vec) -> None:
        self._operand.gather(self._operand.code.element(self._address, index, 8), value)


class Bits:
    """The stream of conditions that are packed eight to a byte."""

    def __init__(self, operand: Operand, span: Span):
        self._code, self._lanes = operand.code, operand.lanes
        self._address = operand.address
        self._lane = ir.IntType(8 * ITEM_SIZE[operand.compute])

    def _at(self, index: Scalar) -> Scalar:
        return self._code.add(self._address, self._code.div(index, 8))

    def read(self, index: Scalar) -> Vec:
        # A bitcast to a vector of i1 would say the same, but LLVM may take that apart lane by lane.
        code = self._code
        packed = code.builder.zext(code.load(self._at(index), ir.IntType(self._lanes)), self._lane)
        bits = code.integers([1 << lane for lane in range(self._lanes)], self._lane)
        return (code.splat(packed, self._lanes) & bits) == bits

    def write(self, index: Scalar, value: Vec) -> None:
        self._code.store(self._at(index), self._code.builder.bitcast(value.value, ir.IntType(self._lanes)))


class Repeated:
    """The stream of a broadcast operand whose elements each repeat for at least a vector's length.

    A vector therefore touches one channel or two.
    """

    def __init__(self, operand: Operand, span: Span):
        code = self._code = operand.code
        self._operand, self._real, self._is_flat = operand, span.real, span.is_flat
        self._address, self._sums = operand.address, operand.partial_sums(span.part)
        self._channels, self._inner = operand.field(Field.CHANNELS), operand.field(Field.INNER)
        self._channel = Variable(code, code.rem(code.div(span.start, self._inner), self._channels))
        self._left = Variable(code, code.sub(self._inner, code.rem(span.start, self._inner)))

    def _step(self) -> tuple[Scalar, Scalar, Scalar]:
        """This vector's channel, the next channel, and how many elements are left in the first."""
        code, lanes = self._code, self._operand.lanes
        channel, left = self._channel.get(), self._left.get()
        following = code.wrapped(code.add(channel, 1), self._channels)
        ends = code.test(left, "<=", lanes)
        self._channel.set(code.choose(ends, following, channel))
        self._left.set(code.sub(code.choose(ends, code.add(left, self._inner), left), lanes))
        return channel, following, left

    def _splat(self, channel: Scalar) -> Vec:
        return self._code.spread(self._operand.load(self._address, channel, 1), self._operand.lanes)

    def read(self, index: Scalar) -> Vec:
        code, lanes = self._code, self._operand.lanes
        channel, following, left = self._step()
        whole, before = self._splat(channel), code.builder.block
        with code.builder.if_then(code.test(left, "<", lanes)):
            mixed, mixing = (
                code.first_lanes(left, lanes).select(whole, self._splat(following)),
                code.builder.block,
            )
        value = code.builder.phi(whole.value.type)
        value.add_incoming(whole.value, before)
        value.add_incoming(mixed.value, mixing)
        return code.vector(value)

    def write(self, index: Scalar, value: Vec) -> None:
        code, lanes = self._code, self._operand.lanes
        channel, following, left = self._step()
        neutral = self._operand.neutral
        value = value if self._is_flat else self._real.select(value, neutral)
        with code.builder.if_else(code.test(left, ">=", lanes)) as (whole, split):
            with whole:
                self._add(channel, value)
            with split:
                first = code.first_lanes(left, lanes)
                self._add(channel, first.select(value, neutral))
                self._add(following, (self._real & ~first).select(value, neutral))

    def _add(self, channel: Scalar, value: Vec) -> None:
        code, operand = self._code, self._operand
        # A statistic is added in float64 throughout, as it is on the portable path.
        value = value.to(F64) if operand.slot.statistic == "sum" else value
        while value.lanes > SUM_LANES:
            value = operand.combined(*code.halves(value))
        operand.gather(code.element(self._sums, channel, 8 * SUM_LANES), value)


class Tiled:
    """The stream of a broadcast operand with shorter repeats. It is spelled out in a *tile* that cycles."""

    def __init__(self, operand: Operand, span: Span):
        self._code, self._operand, self._real = operand.code, operand, span.real
        self._tile, self._sums = operand.shared(), operand.partial_sums(span.part)
        self._period = operand.field(Field.PERIOD)
        self._offset = Variable(self._code, self._code.rem(span.start, self._period))

    def _step(self) -> Scalar:
        offset = self._offset.get()
        self._offset.set(self._code.wrapped(self._code.add(offset, self._operand.lanes), self._period))
        return offset

    def read(self, index: Scalar) -> Vec:
        compute = self._operand.compute
        address = self._code.element(self._tile, self._step(), ITEM_SIZE[compute])
        return self._code.load_vector(address, STORAGE[compute], self._operand.lanes)

    def write(self, index: Scalar, value: Vec) -> None:
        operand = self._operand
        operand.gather(
            self._code.element(self._sums, self._step(), 8), self._real.select(value, operand.neutral)
        )


# A scalar's gradient is summed as a single channel.
STREAMS: dict[Kind, type[Full | Bits | Repeated | Tiled]] = {
    Kind.FULL: Full,
    Kind.TOTAL: Total,
    Kind.BITS: Bits,
    Kind.SCALAR: Repeated,
    Kind.REPEATED: Repeated,
    Kind.TILED: Tiled,
}


def fill_tile(operand: Operand) -> None:
    """Before the loop: spells out a tiled input, in the compute dtype."""
    code, address, tile = operand.code, operand.address, operand.shared()
    channels = _Cycle(code, operand.field(Field.INNER), operand.field(Field.CHANNELS))
    with code.loop(0, code.add(operand.field(Field.PERIOD), MAX_LANES)) as index:
        value = operand.load(address, channels.step(), 1)
        code.store(code.element(tile, index, ITEM_SIZE[operand.compute]), value.value)


def finish_sums(operand: Operand, parts: Scalar) -> None:
    """After the loop: adds up every part's sums, in a fixed order, and rounds each total once."""
    code, address, totals = operand.code, operand.address, operand.shared()
    count = operand.field(Field.CHANNELS)
    if operand.slot.kind is Kind.TILED:
        inner, length = operand.field(Field.INNER), code.add(operand.field(Field.PERIOD), MAX_LANES)
    else:
        inner, length = SUM_LANES, code.mul(count, SUM_LANES)
    with code.loop(0, parts) as part:
        sums, channels = operand.partial_sums(part), _Cycle(code, inner, count)
        with code.loop(0, length) as index:
            value = operand.gathered(code.element(sums, index, 8), 1)
            operand.gather(code.element(totals, channels.step(), 8), value)
    with code.loop(0, count) as channel:
        operand.store(address, channel, operand.gathered(code.element(totals, channel, 8), 1))


class _Cycle:
    """Counts (i // inner) % channels without dividing."""

    def __init__(self, code: Code, inner: Scalar, channels: Scalar):
        self._code, self._inner, self._channels = code, inner, channels
        self._within, self._channel = Variable(code, 0), Variable(code, 0)

    def step(self) -> Scalar:
        code, channel = self._code, self._channel.get()
        within = code.wrapped(code.add(self._within.get(), 1), self._inner)
        self._within.set(within)
        following = code.wrapped(code.add(channel, 1), self._channels)
        self._channel.set(code.choose(code.test(within, "==", 0), following, channel))
        return channel
