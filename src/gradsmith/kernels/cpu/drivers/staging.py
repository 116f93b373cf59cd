"""The function that copies some steps of a tile between a sequence and a buffer of contiguous steps.

A sequence is (outer, steps, inner) in memory, and a tile is a range of the outer * inner elements of a step.
The function is `f(sequence, buffer, first, width, time, count, steps, inner, pitch)`: it copies `count` steps
from `time`, of `width` elements from `first`. In the buffer, one step follows another by `pitch` elements.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from gradsmith.kernels.cpu.code import Code, Int, Variable
from gradsmith.kernels.cpu.sweep import Unit
from gradsmith.kernels.cpu.vector import F32, F64, I16, Vec

_SIDES = (8, 4, 1)
_ELEMENTS = {2: I16, 4: F32, 8: F64}
# (element of the tile, step) -> an address
_Place = Callable[[Int, Int], Int]


def function(unit: Unit, item: int, to_buffer: bool) -> Code:
    code, element = unit.function("stage", 9), _ELEMENTS[item]
    sequence, buffer, first, width, time, count, steps, inner, pitch = map(code.int, code.function.args)
    zero = code.int(0)

    def in_buffer(index: Int, step: Int) -> Int:
        return buffer + (step * pitch + index) * item

    with code.builder.if_else(code.test(inner, "==", 1)) as (time_is_last, otherwise):
        with time_is_last:
            places: list[_Place] = [
                lambda index, step: sequence + ((first + index) * steps + time + step) * item,
                in_buffer,
            ]
            _transpose(code, element, places, to_buffer, (zero, width), (zero, count), _SIDES)
        with otherwise:
            length = Variable(code, 0)
            with code.each(0, width, length) as index:
                outer, within = (first + index) // inner, (first + index) % inner
                piece = (inner - within).at_most(width - index)
                length.set(piece)
                with code.each(0, count) as step:
                    ends = (
                        sequence + ((outer * steps + time + step) * inner + within) * item,
                        in_buffer(index, step),
                    )
                    source, target = ends if to_buffer else ends[::-1]
                    whole = piece - piece % 8
                    for start, stop, lanes in ((zero, whole, 8), (whole, piece, 1)):
                        with code.each(start, stop, lanes) as at:
                            code.store(
                                target + at * item, code.load_vector(source + at * item, element, lanes).value
                            )
    code.finish()
    return code


def _transpose(
    code: Code,
    element: ir.Type,
    places: Sequence[_Place],
    to_buffer: bool,
    indexes: tuple[Int, Int],
    steps: tuple[Int, Int],
    sides: Sequence[int],
) -> None:
    """A rectangle in squares of the first of `sides`, and what is left of it in smaller ones."""
    (side, *smaller), (in_sequence, in_buffer) = sides, places
    index_end, step_end = (stop - (stop - start) % side for start, stop in (indexes, steps))
    # The largest squares follow the sequence's memory. The rest has too few steps for an inner loop.
    order = 1 if side == _SIDES[0] else -1
    outer, inner = ((indexes[0], index_end), (steps[0], step_end))[::order]
    with code.each(*outer, side) as slow, code.each(*inner, side) as fast:
        index, step = (slow, fast)[::order]
        ends = (
            [in_sequence(index + i, step) for i in range(side)],
            [in_buffer(index, step + i) for i in range(side)],
        )
        sources, targets = ends if to_buffer else ends[::-1]
        rows = _transposed(code, [code.load_vector(source, element, side) for source in sources])
        for target, row in zip(targets, rows, strict=True):
            code.store(target, row.value)
    if smaller:
        _transpose(code, element, places, to_buffer, (indexes[0], index_end), (step_end, steps[1]), smaller)
        _transpose(code, element, places, to_buffer, (index_end, indexes[1]), steps, smaller)


def _transposed(code: Code, rows: list[Vec]) -> list[Vec]:
    """The transpose of a square. Each round swaps the blocks off the diagonal, at half the last size."""
    side = distance = len(rows)
    while distance := distance // 2:
        low = [lane + side - distance if lane & distance else lane for lane in range(side)]
        for upper in (row for row in range(side) if not row & distance):
            pair = rows[upper], rows[upper + distance]
            rows[upper] = code.shuffled(*pair, low)
            rows[upper + distance] = code.shuffled(*pair, [lane + distance for lane in low])
    return rows
