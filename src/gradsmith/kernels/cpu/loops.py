"""A kernel's entry point: it allocates scratch memory, shares the work among threads, and finishes the sums.

That is `int64 run(int64 *geometry, int64 threads, int64 *operands)`. An operand is an address, or the bits of
a double for a number; inputs come before outputs. It returns 0, or 1 if it ran out of memory.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from gradsmith.kernels.cpu.code import Code, Scalar
from gradsmith.kernels.cpu.geometry import CACHE_LINE, SUMMED, Header
from gradsmith.kernels.cpu.streams import Operand, Slot, fill_tile, finish_sums
from gradsmith.kernels.cpu.sweep import Part, Unit
from gradsmith.kernels.cpu.vector import I32, I64
from gradsmith.kernels.layout import Kind

# (code, part, each operand's address, start, stop): emits the work for one range of flat indexes.
Body = Callable[[Code, Part, Sequence[Scalar], Scalar, Scalar], None]


class KernelKey(NamedTuple):
    """All that a kernel is compiled for, besides its graph."""

    compute: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (*self.inputs, *self.outputs)


def python_api(name: str) -> int:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    assert address is not None
    return address


def add_run(unit: Unit, key: KernelKey, body: Body, *, has_buffers: bool) -> Code:
    """Adds the function `run`. `has_buffers` says whether the body uses scratch memory of its own."""
    work = unit.function("work", 6)
    *given, table, start, stop = work.function.args
    body(work, Part(*given), [work.word(table, position) for position in range(len(key.slots))], start, stop)
    work.finish()

    code = unit.function("run", 3)
    geometry, threads, table = code.function.args
    parts = code.smaller(threads, code.word(geometry, Header.MOST_PARTS))
    tiled = [slot for slot in key.inputs if slot.kind is Kind.TILED]
    summed = [slot for slot in key.outputs if slot.kind in SUMMED]
    memory = _allocate(code, geometry, parts) if tiled or summed or has_buffers else None
    scratch = (
        0 if memory is None else code.mul(code.div(code.add(memory, CACHE_LINE - 1), CACHE_LINE), CACHE_LINE)
    )

    def operand(slot: Slot) -> Operand:
        return Operand(code, slot, key.compute, 1, geometry, code.word(table, slot.operand or 0), scratch)

    for slot in tiled:
        fill_tile(operand(slot))
    with code.builder.if_else(code.test(parts, ">", 1)) as (parallel, serial):
        with parallel:
            job = code.buffer(4)
            for index, value in enumerate((geometry, table, scratch, parts)):
                code.set_word(job, index, value)
            # The whole team, even for fewer parts: OpenMP restarts threads when its size changes.
            team, worker = code.builder.trunc(threads, I32), _worker(unit, work).function
            code.call(code.word(geometry, Header.PARALLEL), ir.VoidType(), worker, job, team, I32(0))
        with serial:
            code.invoke(work, geometry, scratch, 0, table, 0, code.word(geometry, Header.SIZE))
    for slot in summed:
        finish_sums(operand(slot), parts)
    if memory is not None:
        code.call(python_api("PyMem_RawFree"), ir.VoidType(), memory)
    code.finish()
    return code


def _worker(unit: Unit, work: Code) -> Code:
    """What each thread runs. Parts do not depend on how many threads turn up, so sums are repeatable."""
    code = unit.function("worker", 1)
    geometry, table, scratch, parts = (code.word(code.function.args[0], index) for index in range(4))
    number, team = (
        code.builder.sext(code.call(code.word(geometry, function), I32), I64)
        for function in (Header.THREAD_NUMBER, Header.TEAM_SIZE)
    )
    size, granule = (code.int(code.word(geometry, word)) for word in (Header.SIZE, Header.GRANULE))
    length = ((size - 1) // parts // granule + 1) * granule
    with code.loop(number, parts, team) as part:
        start = (length * part).at_most(size)
        code.invoke(work, geometry, scratch, part, table, start, (start + length).at_most(size))
    code.finish()
    return code


def _allocate(code: Code, geometry: Scalar, parts: Scalar) -> Scalar:
    size = code.int(parts) * code.word(geometry, Header.PART_BYTES) + code.word(geometry, Header.SHARED_BYTES)
    memory = code.call(python_api("PyMem_RawCalloc"), I64, size + CACHE_LINE, 1)
    with code.builder.if_then(code.test(memory, "==", 0), likely=False):
        code.finish(1)
    return memory
