"""A pass as the extension runs it: a list of calls to C functions, each with the signature of a kernel."""

import ctypes
import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from mxnet.base import _LIB

from gradsmith.compiler.graph import Graph, leaf
from gradsmith.frameworks.mxnet.extension import interpreted
from gradsmith.kernels import cpu
from gradsmith.kernels.layout import ITEM_SIZE, Access, Frame, Kind
from gradsmith.language.config import KERNELS_OFF
from gradsmith.runtime.operands import Shape

DTYPES = dict(enumerate(("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")))
DTYPES[12] = "bfloat16"
TYPE_CODES = {name: code for code, name in DTYPES.items()}
# In place of a dtype.
NUMBER, BITS = "number", "bits"
_BITS_EACH = {BITS: 1, "bool": 8, "int8": 8, "uint8": 8, "int32": 32, "int64": 64}
_BITS_EACH.update({name: 8 * size for name, size in ITEM_SIZE.items()})
_ALIGNMENT = 64
_helpers: dict[str, int] = {}
# A graph owns its code, and the extension keeps only the address. The op may not hold the graph: when two
# threads plan at once, one plan replaces the other.
_scheduled: set[Graph] = set()


class Place(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    NUMBER = 2
    LITERAL = 3
    SCRATCH = 4  # lives for one pass
    SAVED = 5  # lives from forward to backward
    GENERATOR = 6


class Value(NamedTuple):
    """A number or a dense tensor. `at` is an index, an offset in bytes, or a literal's bits."""

    place: Place
    at: int
    shape: Shape = ()
    dtype: str = NUMBER

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return -(-self.size * _BITS_EACH[self.dtype] // 8)


class Arena:
    def __init__(self, place: Place):
        self._place = place
        self.bytes = 0

    def new(self, shape: Shape, dtype: str) -> Value:
        value = Value(self._place, self.bytes, shape, dtype)
        self.bytes += -(-value.bytes // _ALIGNMENT) * _ALIGNMENT
        return value


def use_library(library: ctypes.CDLL) -> None:
    _helpers.update(
        {
            name: _address(library, f"gradsmith_{name}")
            for name in ("expand", "reduce", "copy", "clear", "draw")
        }
    )


def why_no_kernel(graph: Graph, enabled: bool) -> str | None:
    return cpu.why_not(graph) if enabled else KERNELS_OFF


class Pass:
    def __init__(self, outputs: Sequence[Value], compute: str, kernels: bool):
        self._outputs, self._compute, self._kernels = outputs, compute, kernels
        self._scratch = Arena(Place.SCRATCH)
        self._steps: list[list[int]] = []

    def words(self) -> list[int]:
        header = [*(output.bytes for output in self._outputs), self._scratch.bytes, len(self._steps)]
        return [*header, *(word for step in self._steps for word in step)]

    def temporary(self, shape: Shape) -> Value:
        return self._scratch.new(shape, self._compute)

    def copy(self, source: Value, target: Value) -> None:
        self._call(_helpers["copy"], [target.bytes], [source, target])

    def clear(self, target: Value) -> None:
        self._call(_helpers["clear"], [target.bytes], [target])

    def draw(self, target: Value) -> None:
        self._call(_helpers["draw"], [target.size], [Value(Place.GENERATOR, 0), target])

    def total(self, terms: Sequence[Value], target: Value) -> None:
        self.elementwise(_sum_of(len(terms)), target.shape, terms, [target])

    def elementwise(
        self, graph: Graph, shape: Shape, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        """Runs `graph` over `shape`. An output that is smaller than that gets the sum."""
        frame = Frame.like(shape, None)
        # What one flat pass cannot reach, or read, goes through a temporary of the whole shape.
        read, written = (
            [value if _access(frame, value) else self.temporary(shape) for value in values]
            for values in (inputs, outputs)
        )
        for small, large in zip(inputs, read, strict=True):
            if large is not small:
                self._broadcast("expand", small, large, small, large)
        accesses = [access for value in (*read, *written) if (access := _access(frame, value))]
        self._call(*self._loop(graph, frame.size, accesses), [*read, *written])
        for small, large in zip(outputs, written, strict=True):
            if large is not small:
                self._broadcast("reduce", large, small, small, large)

    def _loop(self, graph: Graph, size: int, accesses: Sequence[Access]) -> tuple[int, list[int]]:
        _scheduled.add(graph)
        if why_no_kernel(graph, self._kernels) is None:
            try:
                return _kernel(graph, self._compute, size, accesses)
            except cpu.CannotLoad as error:
                cpu.give_up(error)
        return interpreted.step(graph, self._compute, size, accesses)

    def _broadcast(self, helper: str, source: Value, target: Value, small: Value, large: Value) -> None:
        own = (1,) * (len(large.shape) - len(small.shape)) + small.shape
        strides = [0 if length == 1 else math.prod(own[axis + 1 :]) for axis, length in enumerate(own)]
        header = [TYPE_CODES[source.dtype], TYPE_CODES[target.dtype], large.size, small.size, len(own)]
        self._call(_helpers[helper], [*header, *large.shape, *strides], [source, target])

    def _call(self, function: int, geometry: Sequence[int], operands: Sequence[Value]) -> None:
        places = [word for value in operands for word in (value.place, value.at)]
        self._steps.append([function, len(geometry), *geometry, len(operands), *places])


def _access(frame: Frame, value: Value) -> Access | None:
    if value.dtype in (NUMBER, BITS):
        return Access(Kind.NUMBER if value.dtype == NUMBER else Kind.BITS)
    return frame.access(value.shape, frame.dense_strides(value.shape), value.dtype)


def _kernel(graph: Graph, compute: str, size: int, accesses: Sequence[Access]) -> tuple[int, list[int]]:
    from gradsmith.kernels.cpu.geometry import Field, Pool, word_of
    from gradsmith.kernels.cpu.kernel import prepare

    arity = len(graph.inputs)
    kernel, geometry = prepare(graph, compute, size, accesses[:arity], accesses[arity:], Pool.of(_LIB))
    words = (ctypes.c_int64 * word_of(len(accesses), Field(0))).from_address(geometry.address)
    return kernel.address, list(words)


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.cache
def _sum_of(count: int) -> Graph:
    terms = tuple(leaf("term") for _ in range(count))
    return Graph("total", terms, (functools.reduce(operator.add, terms),))
