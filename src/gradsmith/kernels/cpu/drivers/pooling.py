"""The functions that reduce each run of a buffer to one value, and that repeat such values over their runs.

Each is `int64 f(source, target, size, line, group)`, and returns the number of runs. Buffers are padded, so a
vector may reach past a run's end. The order of additions depends on the run's length alone.
"""

from collections.abc import Callable

from gradsmith.kernels.cpu.code import Code, Int, Scalar, Variable
from gradsmith.kernels.cpu.storage import STORAGE
from gradsmith.kernels.cpu.sweep import Unit
from gradsmith.kernels.cpu.vector import F64, Vec
from gradsmith.kernels.layout import ITEM_SIZE

_LANES = 16


def are_whole(code: Code, size: Int, line: Int, group: Int) -> Scalar:
    """Whether all runs are whole vectors of one length. Nothing past their end is then read."""
    return code.test(line % group + size % group + group % _LANES, "==", 0)


def function(unit: Unit, compute: str, kind: str) -> Code:
    """Builds one of them. `kind` is "sum", "amax", "count", "repeat", or "size" for an amax of `abs`."""
    code, element, item = unit.function(kind, 5), STORAGE[compute], ITEM_SIZE[compute]
    source, target, size, line, group = map(code.int, code.function.args)

    def load(index: Int) -> Vec:
        return code.load_vector(source + index * item, element, _LANES)

    def one_run(start: Int, length: Int, number: Int, is_whole: bool) -> None:
        if kind == "repeat":
            # What spills into the next run is overwritten by it.
            repeated = code.spread(code.load_vector(source + number * item, element, 1), _LANES)
            with code.each(start, start + length, _LANES) as index:
                code.store(target + index * item, repeated.value)
            return
        if kind == "count":
            value = code.splat(length.value, 1)
        elif kind == "sum":
            value = _folded(code, start, length, is_whole, lambda index: load(index).to(F64), Vec.__add__, 0)
        elif kind == "size":
            value = _folded(
                code, start, length, is_whole, lambda at: abs(load(at)).as_integer(), _larger, 0
            ).as_float()
        else:
            lowest = -(1 << (8 * item - 1))
            key = _folded(code, start, length, is_whole, lambda index: _ordered(load(index)), _larger, lowest)
            value = _flipped(key).as_float()
        code.store(target + number * item, value.to(element).value)

    # Short runs are mostly overhead, so runs that are all whole vectors of one length get a plainer loop.
    with code.builder.if_then(are_whole(code, size, line, group)):
        with code.each(0, size // group) as number:
            one_run(number * group, group, number, True)
        code.finish(size // group)
    count = Variable(code, 0)
    with code.each(0, size, line) as line_start:
        line_end = (line_start + line).at_most(size)
        with code.each(line_start, line_end, group) as start:
            number = code.int(count.get())
            count.set(number + 1)
            one_run(start, group.at_most(line_end - start), number, False)
    code.finish(count.get())
    return code


def _folded(
    code: Code,
    start: Int,
    length: Int,
    is_whole: bool,
    load: Callable[[Int], Vec],
    combine: Callable[[Vec, Vec], Vec],
    neutral: float,
) -> Vec:
    """A run, combined into one lane. Unless it `is_whole` vectors, the first vector is the short one."""
    short = _LANES if is_whole else (length - 1) % _LANES + 1
    total = load(start) if is_whole else code.first_lanes(short, _LANES).select(load(start), neutral)
    total = code.fold(
        start + short, start + length, _LANES, total, lambda index, so_far: combine(so_far, load(index))
    )
    while total.lanes > 1:
        total = combine(*code.halves(total))
    return total


def _ordered(value: Vec) -> Vec:
    """Integers in the order of the floats, with NaN above all. Their maximum takes one instruction."""
    return _flipped((value != value).select(abs(value), value).as_integer())


def _flipped(bits: Vec) -> Vec:
    return bits ^ (bits >> (bits.bits - 1)).lshr(1)


def _larger(a: Vec, b: Vec) -> Vec:
    return a.intrinsic("smax", b)
