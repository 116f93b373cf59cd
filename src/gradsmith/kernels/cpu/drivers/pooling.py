"""The functions that reduce each run of a buffer to one value, and that repeat such values over their runs.

Each is `int64 f(source, target, size, line, group)`, and returns the number of runs. Buffers are padded, so a
vector may reach past a run's end. The order of additions depends on the run's length alone.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from gradsmith.kernels.cpu.code import Code, Int, Scalar, Variable
from gradsmith.kernels.cpu.storage import STORAGE
from gradsmith.kernels.cpu.sweep import Unit
from gradsmith.kernels.cpu.vector import F64, Vec
from gradsmith.kernels.layout import ITEM_SIZE

_LANES = 16
# Combining a vector's lanes is most of the work on a run this short, so a batch of runs shares that.
_SHORT_GROUPS, _BATCH = (16, 32, 64), 4


def are_whole(code: Code, size: Int, line: Int, group: Int) -> Scalar:
    """Whether all runs are whole vectors of one length. Nothing past their end is then read."""
    return code.test(line % group + size % group + group % _LANES, "==", 0)


def function(unit: Unit, compute: str, kind: str, written_group: int | None) -> Code:
    """Builds one of them. `kind` is "sum", "amax", "count", "repeat", or "size" for an amax of `abs`.

    `written_group` is the `group` that the op asks for. If that is short, runs of that length are taken in
    batches, with no loop inside a run.
    """
    code, element, item = unit.function(kind, 5), STORAGE[compute], ITEM_SIZE[compute]
    source, target, size, line, group = map(code.int, code.function.args)

    def load(index: Int) -> Vec:
        return code.load_vector(source + index * item, element, _LANES)

    def repeated(number: Int) -> Vec:
        return code.spread(code.load_vector(source + number * item, element, 1), _LANES)

    def store(index: Int, value: Vec) -> None:
        code.store(target + index * item, value.to(element).value)

    def one_run(start: Int, length: Int, number: Int, is_whole: bool) -> None:
        if kind == "repeat":
            # What spills into the next run is overwritten by it.
            value = repeated(number)
            with code.each(start, start + length, _LANES) as index:
                store(index, value)
        elif kind == "count":
            store(number, code.splat(length.value, 1))
        else:
            reduction = _reduction(kind, item)
            store(number, reduction.finished(code, reduction.folded(code, load, start, length, is_whole)))

    def batch(first: Int, length: int) -> None:
        runs = [[(first + run) * length + at for at in range(0, length, _LANES)] for run in range(_BATCH)]
        if kind == "repeat":
            for run, indexes in enumerate(runs):
                value = repeated(first + run)
                for index in indexes:
                    store(index, value)
        else:
            reduction = _reduction(kind, item)
            totals = [reduce(reduction.combine, map(reduction.coded, map(load, run))) for run in runs]
            store(first, reduction.finished(code, *totals))

    # Short runs are mostly overhead, so runs that are all whole vectors of one length get a plainer loop.
    with code.builder.if_then(are_whole(code, size, line, group)):
        if written_group in _SHORT_GROUPS and kind != "count":
            fill_batches = code.test(size % (_BATCH * written_group), "==", 0)
            with code.builder.if_then(code.builder.and_(fill_batches, code.test(group, "==", written_group))):
                with code.each(0, size // written_group, _BATCH) as number:
                    batch(number, written_group)
                code.finish(size // written_group)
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


class _Reduction(NamedTuple):
    """One kind of reduction, as steps on vectors.

    Values are `coded` into a form that is accurate or quick to `combine`, and the total is `decoded` again.
    `neutral` is the coded value that changes no total.
    """

    coded: Callable[[Vec], Vec]
    combine: Callable[[Vec, Vec], Vec]
    neutral: float
    decoded: Callable[[Vec], Vec]

    def folded(self, code: Code, load: Callable[[Int], Vec], start: Int, length: Int, is_whole: bool) -> Vec:
        """A run, combined into one vector. Unless it `is_whole` vectors, the first is the short one."""
        short = _LANES if is_whole else (length - 1) % _LANES + 1
        first = self.coded(load(start))
        first = first if is_whole else code.first_lanes(short, _LANES).select(first, self.neutral)
        return code.fold(
            start + short,
            start + length,
            _LANES,
            first,
            lambda index, so_far: self.combine(so_far, self.coded(load(index))),
        )

    def finished(self, code: Code, *totals: Vec) -> Vec:
        """A vector with a lane for each of `totals`, in which all of that one's lanes are combined."""
        while len(totals) > 1:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = tuple(code.shuffled(a, b, range(2 * a.lanes)) for a, b in pairs)
        (total,), half = totals, _LANES // 2
        while half:
            low = [lane for lane in range(total.lanes) if not lane & half]
            high = [lane + half for lane in low]
            total = self.combine(code.shuffled(total, total, low), code.shuffled(total, total, high))
            half //= 2
        return self.decoded(total)


def _reduction(kind: str, item: int) -> _Reduction:
    if kind == "sum":
        return _Reduction(lambda value: value.to(F64), Vec.__add__, 0, lambda total: total)
    if kind == "size":
        return _Reduction(lambda value: abs(value).as_integer(), _larger, 0, Vec.as_float)
    return _Reduction(_ordered, _larger, -(1 << (8 * item - 1)), lambda key: _flipped(key).as_float())


def _ordered(value: Vec) -> Vec:
    """Integers in the order of the floats, with NaN above all. Their maximum takes one instruction."""
    return _flipped((value != value).select(abs(value), value).as_integer())


def _flipped(bits: Vec) -> Vec:
    return bits ^ (bits >> (bits.bits - 1)).lshr(1)


def _larger(a: Vec, b: Vec) -> Vec:
    return a.intrinsic("smax", b)
