"""Scalar code around the vectors: functions, loops, variables and memory. Addresses are plain integers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from gradsmith.kernels.cpu.target import Target
from gradsmith.kernels.cpu.vector import I32, I64, Vec, splat

Scalar = Any  # an ir.Value, an Int, or a Python int that stands for an i64
WORD = 8


class Int:
    """A 64-bit integer that reads like arithmetic. Division is unsigned."""

    def __init__(self, code: "Code", value: Scalar):
        self._code, self.value = code, _value(value)

    def __add__(self, other: Scalar) -> "Int":
        return Int(self._code, self._code.add(self, other))

    def __sub__(self, other: Scalar) -> "Int":
        return Int(self._code, self._code.sub(self, other))

    def __mul__(self, other: Scalar) -> "Int":
        return Int(self._code, self._code.mul(self, other))

    def __floordiv__(self, other: Scalar) -> "Int":
        return Int(self._code, self._code.div(self, other))

    def __mod__(self, other: Scalar) -> "Int":
        return Int(self._code, self._code.rem(self, other))

    def at_most(self, other: Scalar) -> "Int":
        return Int(self._code, self._code.smaller(self, other))


class Variable:
    """A 64-bit integer that the generated code can change."""

    def __init__(self, code: "Code", initial: Scalar):
        self._builder = code.builder
        self._slot = code.allocate(I64)
        self.set(initial)

    def get(self) -> Scalar:
        return self._builder.load(self._slot)

    def set(self, value: Scalar) -> None:
        self._builder.store(_value(value), self._slot)


class Code:
    """The body of a function that takes and returns 64-bit integers."""

    def __init__(self, module: ir.Module, target: Target, name: str, parameters: int):
        self.target = target
        self.function = ir.Function(module, ir.FunctionType(I64, [I64] * parameters), name)
        self.function.attributes.add("nounwind")
        self._entry = self.function.append_basic_block()
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        ir.IRBuilder(self._entry).branch(self.builder.block)

    def allocate(self, kind: ir.Type) -> Scalar:
        """A pointer to stack memory, reserved once however often this point is reached."""
        builder = ir.IRBuilder(self._entry)
        builder.position_at_start(self._entry)
        return builder.alloca(kind)

    def buffer(self, words: int) -> Scalar:
        return self.builder.ptrtoint(self.allocate(ir.ArrayType(I64, words)), I64)

    def add(self, a: Scalar, b: Scalar) -> Scalar:
        return self.builder.add(_value(a), _value(b))

    def sub(self, a: Scalar, b: Scalar) -> Scalar:
        return self.builder.sub(_value(a), _value(b))

    def mul(self, a: Scalar, b: Scalar) -> Scalar:
        return self.builder.mul(_value(a), _value(b))

    def div(self, a: Scalar, b: Scalar) -> Scalar:
        return self.builder.udiv(_value(a), _value(b))

    def rem(self, a: Scalar, b: Scalar) -> Scalar:
        return self.builder.urem(_value(a), _value(b))

    def test(self, a: Scalar, relation: str, b: Scalar) -> Scalar:
        return self.builder.icmp_signed(relation, _value(a), _value(b))

    def choose(self, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return self.builder.select(condition, _value(a), _value(b))

    def smaller(self, a: Scalar, b: Scalar) -> Scalar:
        return self.choose(self.test(a, "<", b), a, b)

    def wrapped(self, a: Scalar, period: Scalar) -> Scalar:
        """a % period, for an `a` below twice the period."""
        return self.choose(self.test(a, "<", period), a, self.sub(a, period))

    def element(self, address: Scalar, index: Scalar, size: int) -> Scalar:
        return self.add(address, self.mul(index, size))

    def load(self, address: Scalar, kind: ir.Type) -> Scalar:
        return self.builder.load(self.builder.inttoptr(_value(address), kind.as_pointer()), align=1)

    def store(self, address: Scalar, value: Scalar) -> None:
        value = _value(value)
        self.builder.store(value, self.builder.inttoptr(_value(address), value.type.as_pointer()), align=1)

    def prefetch(self, address: Scalar) -> None:
        """Asks for an address to be cached. Any address will do, since a prefetch never faults."""
        pointer, module = I64.as_pointer(), self.function.module
        kind = ir.FunctionType(ir.VoidType(), [pointer, I32, I32, I32])
        function = module.globals.get("llvm.prefetch.p0") or ir.Function(module, kind, "llvm.prefetch.p0")
        # For reading, into every level of the cache of data.
        self.builder.call(function, [self.builder.inttoptr(_value(address), pointer), I32(0), I32(3), I32(1)])

    def word(self, address: Scalar, index: int) -> Scalar:
        return self.load(self.add(address, index * WORD), I64)

    def set_word(self, address: Scalar, index: int, value: Scalar) -> None:
        self.store(self.add(address, index * WORD), value)

    def vector(self, value: ir.Value) -> Vec:
        return Vec(self.builder, value, self.target)

    def load_vector(self, address: Scalar, element: ir.Type, lanes: int) -> Vec:
        return self.vector(self.load(address, ir.VectorType(element, lanes)))

    def splat(self, scalar: Scalar, lanes: int) -> Vec:
        return splat(self.builder, scalar, lanes, self.target)

    def spread(self, single: Vec, lanes: int) -> Vec:
        """A vector of one lane, repeated."""
        return self.splat(self.builder.extract_element(single.value, I32(0)), lanes)

    def integers(self, values: Sequence[int], element: ir.Type = I32) -> Vec:
        return self.vector(ir.Constant(ir.VectorType(element, len(values)), list(values)))

    def shuffled(self, a: Vec, b: Vec, lanes: Sequence[int]) -> Vec:
        """A vector of the chosen `lanes`, which count through `a` and on through `b`."""
        return self.vector(self.builder.shuffle_vector(a.value, b.value, self.integers(lanes).value))

    def halves(self, vector: Vec) -> tuple[Vec, Vec]:
        lanes = range(vector.lanes)
        half = len(lanes) // 2
        return self.shuffled(vector, vector, lanes[:half]), self.shuffled(vector, vector, lanes[half:])

    def first_lanes(self, count: Scalar, lanes: int) -> Vec:
        """The mask of the lanes below `count`."""
        return self.integers(range(lanes)) < self.splat(
            self.builder.trunc(self.smaller(count, lanes), I32), lanes
        )

    def call(self, address: Scalar, result: ir.Type, *arguments: Scalar) -> Scalar:
        """Calls the C function at an address. Going by address leaves the linker no symbol to miss."""
        values = [_value(argument) for argument in arguments]
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(self.builder.inttoptr(_value(address), kind.as_pointer()), values)

    def invoke(self, other: "Code", *arguments: Scalar) -> Scalar:
        return self.builder.call(other.function, [_value(argument) for argument in arguments])

    def finish(self, result: Scalar = 0) -> None:
        self.builder.ret(_value(result))

    @contextmanager
    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[Scalar]:
        """A counting loop round the block. `step` may be a Variable that the body sets."""
        builder, before = self.builder, self.builder.block
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        builder.cbranch(self.test(start, "<", stop), body, after)
        builder.position_at_end(body)
        index = builder.phi(I64)
        index.add_incoming(_value(start), before)
        yield index
        following = self.add(index, step.get() if isinstance(step, Variable) else step)
        index.add_incoming(following, builder.block)
        builder.cbranch(self.test(following, "<", stop), body, after)
        builder.position_at_end(after)

    @contextmanager
    def each(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[Int]:
        with self.loop(start, stop, step) as index:
            yield self.int(index)

    def fold(
        self, start: Scalar, stop: Scalar, step: Scalar, first: Vec, turn: Callable[[Int, Vec], Vec]
    ) -> Vec:
        """A loop that carries a vector in registers. A Variable would go through memory."""
        before = self.builder.block
        with self.each(start, stop, step) as index:
            carried = self.builder.phi(first.value.type)
            following, last = turn(index, self.vector(carried)), self.builder.block
        result = self.builder.phi(first.value.type)
        for phi in (carried, result):
            phi.add_incoming(first.value, before)
            phi.add_incoming(following.value, last)
        return self.vector(result)

    def copy(self, to: Scalar, source: Scalar, count: Scalar, size: int) -> None:
        with self.loop(0, count) as index:
            item = self.load(self.element(source, index, size), ir.IntType(8 * size))
            self.store(self.element(to, index, size), item)

    def int(self, value: Scalar) -> Int:
        return Int(self, value)


def _value(scalar: Scalar) -> ir.Value:
    return I64(scalar) if isinstance(scalar, int) else scalar.value if isinstance(scalar, Int) else scalar
