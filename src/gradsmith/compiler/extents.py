"""Arithmetic on extents. An *extent* says of each axis of a shape whether its size is other than 1.

Emitted modules hold copies of these functions, so they import nothing of ours and raise ValueError. An
argument named `parts` lists extents, and stands for that of their shapes broadcast together.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

Extent = tuple[bool, ...]
# As the axes of a reduction: every axis but the first, whatever the rank.
ALL_BUT_FIRST = "all but the first"


def extent_of(shape: Iterable[Any]) -> Extent:
    return tuple(bool(size != 1) for size in shape)


def joined(parts: Sequence[Extent]) -> Extent:
    """The extent of the shapes broadcast together."""
    return tuple(map(any, zip_longest(*map(reversed, parts), fillvalue=False)))[::-1]


def long_axes(reduction: str, given: Any, parts: Sequence[Extent]) -> tuple[int, ...]:
    """The axes that a reduction was given, as negative numbers, without those of size 1."""
    extent = joined(parts)
    rank = len(extent)
    given = range(rank) if given is None else range(1, max(rank, 2)) if given == ALL_BUT_FIRST else given
    axes = [axis % rank - rank for axis in given if -rank <= axis < rank]
    if len(set(axes)) < len(given):
        fault = "names an axis twice" if len(axes) == len(given) else "is out of range"
        listed = given[0] if len(given) == 1 else tuple(given)
        raise ValueError(
            f"{reduction} over `axis={listed}` of a value with {rank} axes, and that {fault}.\n`axis` counts "
            f"in the shape of the inputs that the value depends on. Pass other axes, or other inputs."
        )
    return tuple(sorted(axis for axis in axes if extent[axis]))


def after_reducing(axes: Sequence[int], parts: Sequence[Extent]) -> Extent:
    extent = joined(parts)
    return tuple(is_long and axis not in axes for axis, is_long in enumerate(extent, -len(extent)))


def collapsed_axes(parts: Sequence[Extent], sources: Sequence[Extent]) -> tuple[int, ...]:
    """The axes along which a value has size 1, though the inputs that it comes from do not."""
    own, whole = joined(parts), joined(sources)
    return tuple(axis for axis in range(-len(own), 0) if whole[axis] and not own[axis])


def check_summed_once(op: str, name: str, axes: Sequence[int], parts: Sequence[Extent]) -> None:
    """Refuses a rule that sums `dy` over `axes` if gradsmith would do that sum again.

    `parts` are the extents of an input and of its gradient.
    """
    kept = joined(parts)
    if not all(-axis <= len(kept) and kept[axis] for axis in axes):
        raise ValueError(
            f"The rule of `{op}` sums the gradient of `{name}` over an axis along which that input is "
            f"broadcast. gradsmith does that sum too, so it would count twice.\n"
            f"Return a gradient for each element of the result."
        )
