"""Code that reads or writes one operand, a vector at a time. There is a class for each kind of access.

A stream is made before the loop. Inside it, `read` or `write` is emitted once, and moves the stream on.
"""

from typing import NamedTuple

from llvmlite import ir

from gradsmith.kernels.cpu.code import Code, Scalar, Variable
from gradsmith.kernels.cpu.geometry import SUM_LANES, Field, Header, word_of
from gradsmith.kernels.cpu.storage import STORAGE, narrow, widen
from gradsmith.kernels.cpu.vector import F64, I32, Vec
from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Kind


class Operand(NamedTuple):
    """One operand, as the function under construction sees it."""

    code: Code
    slot: int
    kind: Kind
    dtype: str
    compute: str
    lanes: int
    geometry: Scalar
    operands: Scalar
    scratch: Scalar

    def address(self) -> Scalar:
        return self.code.word(self.operands, self.slot)

    def field(self, field: Field) -> Scalar:
        return self.code.word(self.geometry, word_of(self.slot, field))

    def shared(self) -> Scalar:
        return self.code.add(self.scratch, self.field(Field.SHARED_OFFSET))

    def partial_sums(self, part: Scalar) -> Scalar:
        code = self.code
        first = code.add(self.scratch, code.word(self.geometry, Header.SHARED_BYTES))
        own = code.add(first, code.mul(part, code.word(self.geometry, Header.PART_BYTES)))
        return code.add(own, self.field(Field.PART_OFFSET))

    def load(self, address: Scalar, index: Scalar, lanes: int) -> Vec:
        raw = self.code.load_vector(
            self.code.element(address, index, ITEM_SIZE[self.dtype]), STORAGE[self.dtype], lanes
        )
        return widen(raw, self.dtype, self.compute)

    def store(self, address: Scalar, index: Scalar, value: Vec) -> None:
        self.code.store(
            self.code.element(address, index, ITEM_SIZE[self.dtype]), narrow(value, self.dtype).value
        )

    def single(self) -> Vec:
        """A number or a scalar, in one lane."""
        if self.kind is Kind.NUMBER:
            number = self.code.splat(self.code.builder.bitcast(self.address(), F64), 1)
            return widen(number, "float64", self.compute)
        return self.load(self.address(), 0, 1)


class Span(NamedTuple):
    """The stretch of the result that one call of the loop covers."""

    part: Scalar
    start: Scalar
    real: Vec  # the lanes that are not padding


class Full:
    def __init__(self, operand: Operand, span: Span):
        self._operand = operand
        self._address = operand.address()

    def read(self, index: Scalar) -> Vec:
        return self._operand.load(self._address, index, self._operand.lanes)

    def write(self, index: Scalar, value: Vec) -> None:
        self._operand.store(self._address, index, value)


class Bits:
    def __init__(self, operand: Operand, span: Span):
        self._code, self._lanes = operand.code, operand.lanes
        self._address = operand.address()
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


class Runs:
    """A run is at least as long as a vector, so a vector touches one channel or two."""

    def __init__(self, operand: Operand, span: Span):
        code = self._code = operand.code
        self._operand, self._real = operand, span.real
        self._address, self._sums = operand.address(), operand.partial_sums(span.part)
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
        # Padding only ever follows the end of the last run.
        with code.builder.if_else(code.test(left, ">=", lanes)) as (whole, split):
            with whole:
                self._add(channel, value)
            with split:
                first = code.first_lanes(left, lanes)
                self._add(channel, first.select(value, 0))
                self._add(following, (self._real & ~first).select(value, 0))

    def _add(self, channel: Scalar, value: Vec) -> None:
        code = self._code
        while value.lanes > SUM_LANES:
            half = value.lanes // 2
            low, high = (
                code.vector(
                    code.builder.shuffle_vector(value.value, value.value, code.integers(lanes, I32).value)
                )
                for lanes in (range(half), range(half, 2 * half))
            )
            value = low + high
        _accumulate(code, code.element(self._sums, channel, 8 * SUM_LANES), value)


class Tiled:
    """Runs are short, so the operand is spelled out in a tile that repeats along the result."""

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
        _accumulate(self._code, self._code.element(self._sums, self._step(), 8), self._real.select(value, 0))


# A scalar's gradient is summed as a single run.
STREAMS: dict[Kind, type[Full | Bits | Runs | Tiled]] = {
    Kind.FULL: Full,
    Kind.BITS: Bits,
    Kind.SCALAR: Runs,
    Kind.RUNS: Runs,
    Kind.TILED: Tiled,
}


def fill_tile(operand: Operand) -> None:
    """Before the loop: spells out a tiled input, in the compute dtype."""
    code, address, tile = operand.code, operand.address(), operand.shared()
    channels = _Cycle(code, operand.field(Field.INNER), operand.field(Field.CHANNELS))
    with code.loop(0, code.add(operand.field(Field.PERIOD), MAX_LANES)) as index:
        value = operand.load(address, channels.step(), 1)
        code.store(code.element(tile, index, ITEM_SIZE[operand.compute]), value.value)


def finish_sums(operand: Operand, parts: Scalar) -> None:
    """After the loop: adds up every part's sums, in a fixed order, and rounds each total once."""
    code, address, totals = operand.code, operand.address(), operand.shared()
    count = operand.field(Field.CHANNELS)
    if operand.kind is Kind.TILED:
        inner, length = operand.field(Field.INNER), code.add(operand.field(Field.PERIOD), MAX_LANES)
    else:
        inner, length = SUM_LANES, code.mul(count, SUM_LANES)
    with code.loop(0, parts) as part:
        sums, channels = operand.partial_sums(part), _Cycle(code, inner, count)
        with code.loop(0, length) as index:
            value = code.load_vector(code.element(sums, index, 8), F64, 1)
            _accumulate(code, code.element(totals, channels.step(), 8), value)
    with code.loop(0, count) as channel:
        operand.store(address, channel, code.load_vector(code.element(totals, channel, 8), F64, 1))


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


def _accumulate(code: Code, address: Scalar, value: Vec) -> None:
    code.store(address, (code.load_vector(address, F64, value.lanes) + value.to(F64)).value)
