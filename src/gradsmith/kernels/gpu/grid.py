"""How a pass is cut into programs: what a kernel is compiled for, and what it is told at run time.

Each program handles BLOCK elements. Usually they follow one another in memory. A kernel that sums gradients
by channel sees the result as a matrix instead, and takes a tile of it, so that it can sum along one side.
Each program writes its own partial sums: with atomic additions, the total would depend on their order.

Scans and rows are cut in other ways, in `scans.py` and `rows.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.kernels.layout import Access, Kind

# Of six pairs from 1024 to 4096 elements and 2 to 8 warps, this measured best on an H200.
BLOCK = 1024
WARPS = 4
# Triton reads memory in vectors only if it knows addresses and sizes to be multiples of this.
ALIGNMENT = 16
NARROW_INDEX_LIMIT = 2**31
CHANNEL_KINDS = (Kind.REPEATED, Kind.TILED)
# Few, because each is another kernel to compile.
_WIDTHS = {Kind.REPEATED: (1024, 256, 64), Kind.TILED: (32, 16, 4)}


class Slot(NamedTuple):
    """An operand as a kernel is compiled for it: an `Access` without its sizes.

    An input is TILED only if its channels are the fastest axis, and is otherwise REPEATED.
    """

    kind: Kind
    dtype: str = ""
    # For an input with channels: whether a run, or else the channel count, is a multiple of ALIGNMENT.
    is_even: bool = False
    # Or, if its channels are the tile's, they need no division: a row or a column tells the channel.
    follows_tile: bool = False
    statistic: str = ""  # as in `Access`


class Tile(NamedTuple):
    """The part of the matrix that one program takes.

    With REPEATED, each row of the matrix belongs to one channel. With TILED, each row passes through them
    all.
    """

    kind: Kind
    width: int

    @property
    def height(self) -> int:
        return max(1, BLOCK // self.width)


class KernelKey(NamedTuple):
    """All that a kernel is compiled for, besides its graph. Sizes are not part of it."""

    compute: str
    indexes: str  # their dtype
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    tile: Tile | None
    is_even: bool  # whether the size, or with a tile the length of a row, is a multiple of ALIGNMENT
    # For each of the graph's `runs_in`: the length of a group, or None for a whole row.
    groups: tuple[int | None, ...] = ()
    warps: int = WARPS


class AnyGrid(ABC):
    """What launching and probing a kernel need to know of a pass."""

    key: KernelKey
    size: int  # of the result, or in a scan of one step
    steps = 1
    inputs: Sequence[Access]
    outputs: Sequence[Access]
    scratch: Sequence[int] = ()  # the length of each buffer in the compute dtype that follows the outputs
    programs: int
    integers: list[int]  # the kernel's arguments after its operands

    @abstractmethod
    def partial_shape(self, output: Access) -> tuple[int, int, int] | None:
        """The shape of an output's partial sums, if it has any. The channels are its middle axis."""

    @abstractmethod
    def sample(self) -> "AnyGrid":
        """A small pass for this very kernel, with several programs, and with a ragged end on every side."""

    def length(self, access: Access) -> int:
        """The number of items in an operand's memory."""
        whole = {Kind.FULL: self.size, Kind.SEQUENCE: self.size * self.steps, Kind.BITS: blocks(self.size, 8)}
        return whole.get(access.kind, access.channels)


class Grid(AnyGrid):
    """The grid of an elementwise pass that is not empty. Outputs that are summed share their channels."""

    def __init__(
        self,
        compute: str,
        size: int,
        inputs: Sequence[Access],
        outputs: Sequence[Access],
        like: KernelKey | None = None,
    ):
        """`like` is the key of an existing kernel, to use in place of the best one. The probe passes it."""
        self.size, self.inputs, self.outputs = size, inputs, outputs
        summed = next((access for access in outputs if access.kind in CHANNEL_KINDS), None)
        if summed is None:
            tile, extents, self.programs, reach = None, [size], blocks(size, BLOCK), size + BLOCK
        else:
            columns = summed.inner * (1 if summed.kind is Kind.REPEATED else summed.channels)
            rows = size // columns
            tile = like.tile if like and like.tile else Tile(summed.kind, best(_WIDTHS[summed.kind], columns))
            self._down, self._across = blocks(rows, tile.height), blocks(columns, tile.width)
            extents, self.programs = [rows, columns], self._down * self._across
            reach = (rows + tile.height) * columns + tile.width
        self.key = like or KernelKey(
            compute,
            indexes_for(reach),
            tuple(input_slot(access, summed) for access in inputs),
            tuple(_output_slot(access, compute) for access in outputs),
            tile,
            extents[-1] % ALIGNMENT == 0,
        )
        self.integers = [*extents, *input_integers(inputs, self.key)]

    def partial_shape(self, output: Access) -> tuple[int, int, int] | None:
        if output.kind is Kind.REPEATED:
            return self.size // (output.channels * output.inner), output.channels, self._across
        if output.kind is Kind.TILED:
            return self._down, output.channels, output.inner
        return (1, 1, self.programs) if output.kind is Kind.SCALAR else None

    def sample(self) -> "Grid":
        key, tile = self.key, self.key.tile
        rows = 1 if tile is None else 3 * (tile.height // 3 + 1)
        columns = ragged(2 * BLOCK if tile is None else tile.width, key.is_even)
        return Grid(key.compute, rows * columns, *sample_operands(key, columns), like=key)


def shares_channels(outputs: Sequence[Access]) -> bool:
    """Whether one grid can write all these outputs."""
    return len({(one.channels, one.inner) for one in outputs if one.kind in CHANNEL_KINDS}) <= 1


def blocks(length: int, block: int) -> int:
    return -(-length // block)


def best(widths: Sequence[int], columns: int) -> int:
    """The first of the falling `widths` that wastes at most a third of its work past the end of a row."""
    return next((one for one in widths if 2 * one * blocks(columns, one) <= 3 * columns), widths[-1])


def indexes_for(reach: int) -> str:
    """The dtype of indexes. `reach` counts masked elements too, since theirs must not overflow either."""
    return "int32" if reach < NARROW_INDEX_LIMIT else "int64"


def ragged(least: int, is_even: bool) -> int:
    """A length a little over `least`, for a sample."""
    return least + (ALIGNMENT - least % ALIGNMENT if is_even else 3 + (least % ALIGNMENT == ALIGNMENT - 3))


def sample_operands(key: KernelKey, columns: int) -> tuple[list[Access], list[Access]]:
    """The inputs and outputs of a sample. If it is a matrix, the number of its rows is a multiple of 3."""

    def access(slot: Slot, follows_tile: bool) -> Access:
        count = columns if follows_tile else ragged(32, slot.is_even)
        layouts = {Kind.REPEATED: (3 if follows_tile else 5, count), Kind.TILED: (count, 1)}
        return Access(slot.kind, slot.dtype, *layouts.get(slot.kind, (1, 1)), slot.statistic)

    return [access(one, one.follows_tile) for one in key.inputs], [access(one, True) for one in key.outputs]


def input_slot(access: Access, tiled: Access | None) -> Slot:
    """An input's slot. `tiled` is an access with the channels that the tile follows, if there is a tile."""
    if access.kind not in CHANNEL_KINDS:
        return Slot(access.kind, access.dtype)
    kind, length = (Kind.TILED, access.channels) if access.inner == 1 else (Kind.REPEATED, access.inner)
    if tiled and (tiled.kind, tiled.channels, tiled.inner) == (kind, access.channels, access.inner):
        return Slot(kind, access.dtype, follows_tile=True)
    return Slot(kind, access.dtype, length % ALIGNMENT == 0)


def input_integers(inputs: Sequence[Access], key: KernelKey) -> list[int]:
    return [integer for pair in zip(inputs, key.inputs, strict=True) for integer in _integers(*pair)]


def _integers(access: Access, slot: Slot) -> tuple[int, ...]:
    if access.kind not in CHANNEL_KINDS:
        return ()
    if slot.follows_tile:
        return (access.channels,) if slot.kind is Kind.REPEATED else ()
    return (access.channels,) if access.inner == 1 else (access.inner, access.channels)


def _output_slot(access: Access, compute: str) -> Slot:
    if access.kind in (Kind.FULL, Kind.BITS):
        return Slot(access.kind, access.dtype)
    return Slot(access.kind, "float64" if access.statistic == "sum" else compute, statistic=access.statistic)
