"""How a pass is cut into programs: what a kernel is compiled for, and what it is told at run time.

Each program handles BLOCK elements. Usually they follow one another in memory. A kernel that sums gradients
by channel sees the result as a matrix instead, and takes a tile of it, so that it can sum along one side.
Each program writes its own partial sums: with atomic additions, the total would depend on their order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.kernels.layout import Access, Kind

# Of six pairs from 1024 to 4096 elements and 2 to 8 warps, this measured best on an H200.
BLOCK = 1024
WARPS = 4
# Triton reads memory in vectors only if it knows addresses and sizes to be multiples of this.
ALIGNMENT = 16
NARROW_INDEX_LIMIT = 2**31
CHANNEL_KINDS = (Kind.RUNS, Kind.TILED)
# Few, because each is another kernel to compile.
_WIDTHS = {Kind.RUNS: (1024, 256, 64), Kind.TILED: (32, 16, 4)}


class Slot(NamedTuple):
    """An operand. An input is TILED only if its channels are the fastest axis, and otherwise in RUNS."""

    kind: Kind
    dtype: str = ""
    # For an input with channels: whether a run, or else the channel count, is a multiple of ALIGNMENT.
    is_even: bool = False
    # Or, if its channels are the tile's, they need no division: a row or a column tells the channel.
    follows_tile: bool = False


class Tile(NamedTuple):
    """With RUNS, each row of the matrix is one run of a channel. With TILED, it passes through them all."""

    kind: Kind
    width: int

    @property
    def height(self) -> int:
        return BLOCK // self.width


class KernelKey(NamedTuple):
    """All that a kernel is compiled for, besides its graph. Sizes are not part of it."""

    compute: str
    indexes: str  # their dtype
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    tile: Tile | None
    is_even: bool  # whether the size, or with a tile the length of a row, is a multiple of ALIGNMENT


class Grid:
    """For a result that is not empty. All the outputs that are summed by channel must have the same ones."""

    def __init__(
        self,
        compute: str,
        size: int,
        inputs: Sequence[Access],
        outputs: Sequence[Access],
        like: KernelKey | None = None,
    ):
        """With `like`, the grid of that kernel, for operands that suit it."""
        self.size, self.inputs, self.outputs = size, inputs, outputs
        summed = next((access for access in outputs if access.kind in CHANNEL_KINDS), None)
        if summed is None:
            tile, extents, self.programs, reach = None, [size], _blocks(size, BLOCK), size + BLOCK
        else:
            columns = summed.inner * (1 if summed.kind is Kind.RUNS else summed.channels)
            rows = size // columns
            tile = like.tile if like and like.tile else _best_tile(summed.kind, columns)
            self._down, self._across = _blocks(rows, tile.height), _blocks(columns, tile.width)
            extents, self.programs = [rows, columns], self._down * self._across
            reach = (rows + tile.height) * columns + tile.width
        slots = like.inputs if like else tuple(_input_slot(access, summed) for access in inputs)
        self.key = like or KernelKey(
            compute,
            # Masked elements have indexes too, and those must not overflow either.
            "int32" if reach < NARROW_INDEX_LIMIT else "int64",
            slots,
            tuple(Slot(a.kind, a.dtype if a.kind in (Kind.FULL, Kind.BITS) else compute) for a in outputs),
            tile,
            extents[-1] % ALIGNMENT == 0,
        )
        # The kernel's arguments after its operands.
        self.integers = [*extents, *(n for pair in zip(inputs, slots, strict=True) for n in _integers(*pair))]

    def partial_shape(self, output: Access) -> tuple[int, int, int] | None:
        """The shape of an output's partial sums, if it has any. The channels are its middle axis."""
        if output.kind is Kind.RUNS:
            return self.size // (output.channels * output.inner), output.channels, self._across
        if output.kind is Kind.TILED:
            return self._down, output.channels, output.inner
        return (1, 1, self.programs) if output.kind is Kind.SCALAR else None


def shares_channels(outputs: Sequence[Access]) -> bool:
    """Whether one grid can write all these outputs."""
    return len({(one.channels, one.inner) for one in outputs if one.kind in CHANNEL_KINDS}) <= 1


def sample(key: KernelKey) -> Grid:
    """A small pass for this very kernel, with several programs, and with a ragged end on every side."""

    def length(least: int, is_even: bool) -> int:
        return least + (ALIGNMENT - least % ALIGNMENT if is_even else 3)

    def input_access(slot: Slot) -> Access:
        if slot.follows_tile:
            return Access(slot.kind, slot.dtype, *layout)
        count = length(32, slot.is_even)
        channels, inner = {Kind.RUNS: (5, count), Kind.TILED: (count, 1)}.get(slot.kind, (1, 1))
        return Access(slot.kind, slot.dtype, channels, inner)

    tile, layout = key.tile, (1, 1)
    if tile is None:
        size = length(2 * BLOCK, key.is_even)
    else:
        columns = length(tile.width, key.is_even)
        size = 3 * (tile.height // 3 + 1) * columns
        layout = (3, columns) if tile.kind is Kind.RUNS else (columns, 1)
    outputs = [
        Access(slot.kind, slot.dtype, *(layout if slot.kind in CHANNEL_KINDS else (1, 1)))
        for slot in key.outputs
    ]
    return Grid(key.compute, size, list(map(input_access, key.inputs)), outputs, like=key)


def _blocks(length: int, block: int) -> int:
    return -(-length // block)


def _best_tile(kind: Kind, columns: int) -> Tile:
    """The widest that wastes at most a third of its work past the end of a row."""
    widths = _WIDTHS[kind]
    fitting = (width for width in widths if 2 * width * _blocks(columns, width) <= 3 * columns)
    return Tile(kind, next(fitting, widths[-1]))


def _input_slot(access: Access, summed: Access | None) -> Slot:
    if access.kind not in CHANNEL_KINDS:
        return Slot(access.kind, access.dtype)
    kind, length = (Kind.TILED, access.channels) if access.inner == 1 else (Kind.RUNS, access.inner)
    if summed and (summed.kind, summed.channels, summed.inner) == (kind, access.channels, access.inner):
        return Slot(kind, access.dtype, follows_tile=True)
    return Slot(kind, access.dtype, length % ALIGNMENT == 0)


def _integers(access: Access, slot: Slot) -> tuple[int, ...]:
    if access.kind not in CHANNEL_KINDS:
        return ()
    if slot.follows_tile:
        return (access.channels,) if slot.kind is Kind.RUNS else ()
    return (access.channels,) if access.inner == 1 else (access.inner, access.channels)
