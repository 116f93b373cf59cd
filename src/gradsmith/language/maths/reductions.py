"""The reductions that an op is written with. Each is NumPy's with `keepdims=True`.

`axis` is an int, a tuple of ints, or None for all, and counts in the shape of `x`. With `group=n`, each run
of n along one axis is reduced, and its result is repeated over the run. The last run may be short.
"""

import numbers

from gradsmith.compiler.extents import ALL_BUT_FIRST
from gradsmith.compiler.graph import Node, Runs
from gradsmith.language.maths import Real
from gradsmith.language.scope import Misuse, current
from gradsmith.language.value import TracedValue, float_node

Axis = int | tuple[int, ...] | None


def sum(x: Real, axis: Axis = -1, *, group: int | None = None) -> TracedValue:
    """The sum over `axis`, or over each `group` of neighbours along it. The axes are kept."""
    return _reduced("sum", x, axis, group)


def mean(x: Real, axis: Axis = -1, *, group: int | None = None) -> TracedValue:
    """The mean over `axis`, or over each `group` of neighbours along it. The axes are kept."""
    return _reduced("mean", x, axis, group)


def amax(x: Real, axis: Axis = -1, *, group: int | None = None) -> TracedValue:
    """The largest over `axis` or each `group`, or NaN if any is. Ties share the gradient evenly."""
    return _reduced("amax", x, axis, group)


def amin(x: Real, axis: Axis = -1, *, group: int | None = None) -> TracedValue:
    """The smallest over `axis` or each `group`, or NaN if any is. Ties share the gradient evenly."""
    return _reduced("amin", x, axis, group)


def mean_by_first_axis(x: Real) -> TracedValue:
    """For the catalogue: the mean over every axis but the first, whatever the rank."""
    return _traced("mean", x, Runs(ALL_BUT_FIRST))


def _reduced(op: str, x: Real, axis: Axis, group: int | None) -> TracedValue:
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if axis is not None and not all(map(_is_int, axes)):
        raise Misuse(
            f"calls `gs.{op}` with `axis={axis!r}`", "Pass an int, a tuple of ints, or None for all."
        )
    if group is not None and not (_is_int(group) and group > 0):
        raise Misuse(
            f"calls `gs.{op}` with `group={group!r}`", "Pass a positive int, or None for whole axes."
        )
    if group is not None and (axis is None or len(axes) != 1):
        raise Misuse(
            f"calls `gs.{op}` with a group and `axis={axis!r}`", "Groups lie along one axis, so name one."
        )
    ints = None if axis is None else tuple(int(one) for one in axes if one is not None)
    return _traced(op, x, Runs(ints, group and int(group)))


def _traced(op: str, x: Real, runs: Runs) -> TracedValue:
    current().grow(1)
    node = float_node(x)
    return TracedValue(Node(op, (node, node), runs))


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
