"""LLVM vectors that read like arithmetic."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from typing import TypeAlias

from llvmlite import ir

from gradsmith.kernels.cpu.target import Target

F32, F64 = ir.FloatType(), ir.DoubleType()
I1, I16, I32, I64 = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64)

VecOrNumber: TypeAlias = "Vec | float"

# From here on, float32 rounds to infinity.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def _binary(on_floats: str, on_integers: str, *, swap: bool = False) -> Callable[[Vec, VecOrNumber], Vec]:
    def method(self: Vec, other: VecOrNumber) -> Vec:
        name = on_floats if self.is_float else on_integers
        if not name:
            raise TypeError(f"{on_floats or on_integers} does not apply to {self.value.type}")
        a, b = self.value, self.coerce(other).value
        emit = getattr(self.builder, name)
        return self.wrap(emit(b, a) if swap else emit(a, b))

    return method


def _comparison(symbol: str) -> Callable[[Vec, VecOrNumber], Vec]:
    def method(self: Vec, other: VecOrNumber) -> Vec:
        if not self.is_float:
            emit = self.builder.icmp_unsigned if self.bits == 1 else self.builder.icmp_signed
        else:
            emit = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.wrap(emit(symbol, self.value, self.coerce(other).value))

    return method


class Vec:
    """A vector of floats, signed integers or i1 masks. Each operation appends to the builder.

    A Python number as an operand takes the type of the other operand.
    """

    __slots__ = ("builder", "target", "value")

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, target: Target) -> None:
        self.builder = builder
        self.value = value
        self.target = target

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def element(self) -> ir.Type:
        return self.value.type.element

    @property
    def is_float(self) -> bool:
        return not isinstance(self.value.type.element, ir.IntType)

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _width(self.value.type.element)

    def wrap(self, value: ir.Value) -> Vec:
        """Another vector in the same function."""
        return Vec(self.builder, value, self.target)

    def constant(self, number: float) -> Vec:
        """The number in every lane, in this vector's type."""
        kind = self.value.type
        return self.wrap(_Splat(kind, _literal(number, self.bits, self.is_float)))

    def coerce(self, operand: VecOrNumber) -> Vec:
        return operand if isinstance(operand, Vec) else self.constant(operand)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swap=True)
    __and__ = __rand__ = _binary("", "and_")
    __or__ = __ror__ = _binary("", "or_")
    __xor__ = __rxor__ = _binary("", "xor")
    __lshift__, __rlshift__ = _binary("", "shl"), _binary("", "shl", swap=True)
    # `>>` keeps the sign, as in Python; `lshr` shifts zeros in.
    __rshift__, __rrshift__ = _binary("", "ashr"), _binary("", "ashr", swap=True)
    lshr = _binary("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return self.wrap(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs") if self.is_float else self.intrinsic("smax", -self)

    def __invert__(self) -> Vec:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a vector has no truth value while its code is being built; use `select`")

    def select(self, a: VecOrNumber, b: VecOrNumber) -> Vec:
        """`a` where this mask holds and `b` elsewhere. One of them must be a vector, to give the type."""
        like = a if isinstance(a, Vec) else b
        if not isinstance(like, Vec):
            raise TypeError("select needs a vector on one side; use `x.constant(number)`")
        return self.wrap(self.builder.select(self.value, like.coerce(a).value, like.coerce(b).value))

    def intrinsic(self, name: str, *operands: VecOrNumber) -> Vec:
        """Call `llvm.<name>`, whose operands and result all have this vector's type."""
        kind, module = self.value.type, self.builder.module
        full_name = f"llvm.{name}.v{self.lanes}{self.element.intrinsic_name}"
        function = module.globals.get(full_name)
        if function is None:
            function = ir.Function(module, ir.FunctionType(kind, [kind] * (1 + len(operands))), full_name)
        return self.wrap(self.builder.call(function, [self.value, *(self.coerce(x).value for x in operands)]))

    def to(self, element: ir.Type) -> Vec:
        """Convert each lane's value. Masks become 0 or 1; floats become integers by truncation."""
        if element == self.element:
            return self
        builder, grows = self.builder, _width(element) > self.bits
        if not isinstance(element, ir.IntType):
            from_float = builder.fpext if grows else builder.fptrunc
            emit = from_float if self.is_float else builder.uitofp if self.bits == 1 else builder.sitofp
        elif self.is_float:
            emit = builder.fptosi
        else:
            emit = builder.zext if self.bits == 1 else builder.sext if grows else builder.trunc
        return self.wrap(emit(self.value, _vector_type(element, self.lanes)))

    def zero_extend(self, element: ir.Type) -> Vec:
        return self.wrap(self.builder.zext(self.value, _vector_type(element, self.lanes)))

    def view(self, element: ir.Type) -> Vec:
        """The same bits, as another type of the same width."""
        return self.wrap(self.builder.bitcast(self.value, _vector_type(element, self.lanes)))

    def as_integer(self) -> Vec:
        return self.view(ir.IntType(self.bits))

    def as_float(self) -> Vec:
        return self.view(F32 if self.bits == 32 else F64)


def splat(builder: ir.IRBuilder, scalar_value: ir.Value, lanes: int, target: Target) -> Vec:
    """A run-time scalar in every lane."""
    undefined = ir.Constant(_vector_type(scalar_value.type, lanes), ir.Undefined)
    first = builder.insert_element(undefined, scalar_value, I32(0))
    return Vec(builder, builder.shuffle_vector(first, undefined, _zero_indexes(lanes)), target)


class _Splat(ir.Constant):  # type: ignore[misc]
    """A constant in LLVM's short form. llvmlite spells out every lane, which is slow to print and parse."""

    def __init__(self, kind: ir.VectorType, literal: str) -> None:
        self.type = kind
        self.constant = f"splat ({kind.element} {literal})"

    def get_reference(self) -> str:
        return self.constant


def _literal(number: float, bits: int, is_float: bool) -> str:
    if not is_float:
        if number != int(number):
            raise TypeError(f"{number} is not an integer")
        half = 1 << (bits - 1)
        return str((int(number) + half) % (2 * half) - half)
    number = float(number)
    if bits == 32:
        overflows = abs(number) >= _FLOAT32_OVERFLOW
        number = number * math.inf if overflows else struct.unpack("f", struct.pack("f", number))[0]
    return "0x" + struct.pack(">d", number).hex()


def _width(element: ir.Type) -> int:
    if isinstance(element, ir.IntType):
        return int(element.width)
    return 32 if element is F32 else 64 if element is F64 else 16


@functools.cache
def _vector_type(element: ir.Type, lanes: int) -> ir.VectorType:
    return ir.VectorType(element, lanes)


@functools.cache
def _zero_indexes(lanes: int) -> ir.Constant:
    return ir.Constant(_vector_type(I32, lanes), 0)
