"""The arithmetic of shapes that lets a tracer follow a tensor through reshapes and reductions.

An op never reshapes. So beside a tensor's own shape, a tracer keeps its *outline*: its sizes along the axes
of the op's result. A statistic has size 1 there on the axes that it reduces, or the number of groups.

A reshape keeps the order of the elements, so two shapes are compared by their *spans*: the ranges of flat
strides over which a smaller tensor is repeated to fill a larger one.
"""

import math
from collections.abc import Iterable
from itertools import zip_longest

Shape = tuple[int, ...]
Spans = list[tuple[int, int]]


def joined(shapes: Iterable[Shape]) -> Shape:
    """The largest size on each axis, with the last axes lined up."""
    return tuple(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def is_same(first: Shape, second: Shape) -> bool:
    """Whether the two differ only in leading axes of size 1."""
    return all(a == b for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1))


def long_sizes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def depth(shape: Shape) -> int:
    """The number of axes, without leading ones of size 1."""
    return next((len(shape) - axis for axis, size in enumerate(shape) if size != 1), 0)


def differing(large: Shape, small: Shape) -> tuple[int, ...]:
    """The negative axes on which `small` is repeated to fill `large`."""
    padded = joined([small, (1,) * len(large)])
    return tuple(axis for axis in range(-len(large), 0) if padded[axis] != large[axis])


def spans(large: Shape, small: Shape) -> Spans:
    """The ranges of flat strides over which `small` is repeated to fill `large`, with neighbours merged."""
    found: Spans = []
    stride = 1
    for size, part in zip_longest(reversed(large), reversed(small), fillvalue=1):
        if 0 < part < size:
            start = found.pop()[0] if found and found[-1][1] == stride else stride
            found.append((start, stride * size // part))
        stride *= size
    return found


def reduced(outline: Shape, shape: Shape, kept: Shape) -> Shape | None:
    """The outline that is left when `shape` is reduced to `kept`, unless that cuts across the axes."""
    wanted, sizes = spans(shape, kept), []
    for axis, size in enumerate(outline):
        stride = math.prod(outline[axis + 1 :])
        end = next((end for start, end in wanted if start <= stride < end), stride)
        sizes.append(max(1, stride * size // end))
    left = tuple(sizes)
    is_even = all(size % part == 0 for size, part in zip(outline, left, strict=True))
    return left if is_even and spans(outline, left) == wanted else None
