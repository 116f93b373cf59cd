"""What a compiled kernel is told at run time: sizes, threads and the layout of its scratch memory.

Shapes are data here, so that one kernel serves them all.
"""

import ctypes
import enum
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.kernels.layout import ITEM_SIZE, MAX_LANES, Access, Kind

# The float64 partial sums that a thread keeps for each channel of a REPEATED gradient.
SUM_LANES = 8
CACHE_LINE = 64
# The kinds of output that are summed.
SUMMED = (Kind.SCALAR, Kind.REPEATED, Kind.TILED)
# A shorter tile is repeated, so that a vector never overlaps the sums that the last few have just stored.
_SHORTEST_TILE = 4 * MAX_LANES
# Threads pay from about this much work: 32K elements of a mask op, or 8K of mish.
_WORK_PER_THREAD = 250_000
_MEMORY_COST = 12


class Pool(NamedTuple):
    """The addresses of three functions of the OpenMP runtime that the framework itself uses."""

    parallel: int  # GOMP_parallel
    thread_number: int  # omp_get_thread_num
    team_size: int  # omp_get_num_threads

    @staticmethod
    def of(library: ctypes.CDLL) -> "Pool | None":
        """The pool of the OpenMP runtime that a framework's library is linked with, if there is one."""
        try:
            functions = (library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads)
        except AttributeError:
            return None
        return Pool(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))


class Header(enum.IntEnum):
    """The first words of a geometry."""

    SIZE = 0
    MOST_PARTS = 1  # the work is cut into one part a thread, but no more than this
    SHARED_BYTES = 2  # scratch memory starts with tiles and totals,
    PART_BYTES = 3  # and goes on with each part's buffers and partial sums
    PARALLEL = 4
    THREAD_NUMBER = 5
    TEAM_SIZE = 6
    GRANULE = 7  # these two are as in `Sizing`
    ELEMENTS = 8


class Field(enum.IntEnum):
    """The words that follow for each operand."""

    CHANNELS = 0
    INNER = 1
    PERIOD = 2  # a tile's length, without the MAX_LANES that repeat its start
    SHARED_OFFSET = 3
    PART_OFFSET = 4


def word_of(slot: int, field: Field) -> int:
    return len(Header) + slot * len(Field) + field


def extra_word(slots: int, index: int) -> int:
    """The position in a geometry of one of `Sizing.words`, for a kernel with `slots` operands."""
    return word_of(slots, Field(0)) + index


class Sizing(NamedTuple):
    """The sizes that a kernel needs in order to cover one frame."""

    size: int  # the flat indexes that threads share. For a scan, those of one step
    elements: int  # of the whole frame
    granule: int = MAX_LANES  # a thread's share is a multiple of this
    buffer_bytes: int = 0  # of scratch memory for each thread
    words: tuple[int, ...] = ()  # whatever else the kernel reads


class Geometry:
    """The array of 64-bit words that tells a kernel the sizes of one call."""

    def __init__(
        self,
        sizing: Sizing,
        inputs: Sequence[Access],
        outputs: Sequence[Access],
        compute: str,
        cost: int,
        pool: Pool | None,
    ):
        words: list[int] = []
        size, shared, part = sizing.elements, 0, padded(sizing.buffer_bytes)
        for slot, access in enumerate((*inputs, *outputs)):
            cycle = access.channels * access.inner
            period = cycle * -(-_SHORTEST_TILE // cycle)
            words += [access.channels, access.inner, period, shared, part]
            if slot < len(inputs):
                shared += (
                    padded((period + MAX_LANES) * ITEM_SIZE[compute]) if access.kind is Kind.TILED else 0
                )
            elif access.kind in SUMMED:
                shared += padded(8 * access.channels)
                part += padded(
                    8 * (period + MAX_LANES if access.kind is Kind.TILED else SUM_LANES * access.channels)
                )
        worth = size * (cost + _MEMORY_COST) // _WORK_PER_THREAD
        # Scratch memory may take as much memory as a float32 result, and no more.
        self.most_parts = max(1, min(worth, 4 * size // max(part, 1))) if pool else 1
        header = [sizing.size, self.most_parts, shared, part, *(pool or (0, 0, 0)), sizing.granule, size]
        words += sizing.words
        self.words = (ctypes.c_int64 * (len(header) + len(words)))(*header, *words)
        self.address = ctypes.addressof(self.words)


def padded(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE
