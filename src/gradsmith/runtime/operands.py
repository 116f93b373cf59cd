"""The rules for a call's operands, and their errors. An operand is an input or a float option of an op.

The rules are the same in every framework, so dtypes go by their names.
"""

import functools
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError, warn
from gradsmith.language.kinds import framework_of
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.language.value import as_float

Shape = tuple[int, ...]
# The size of an axis that a compiled graph learns only when it runs.
DYNAMIC = -1

# The largest magnitude that rounds to zero: half the smallest denormal.
ROUNDS_TO_ZERO = {"float16": 2.0**-25, "bfloat16": 2.0**-134, "float32": 2.0**-150, "float64": 0.0}
LARGEST_LOST = max(ROUNDS_TO_ZERO.values())


class Dtypes(NamedTuple):
    """The dtype that a call computes in, and the one that its result is rounded to."""

    compute: str
    result: str

    def of_gradient(self, dtype: str | None) -> str:
        """The dtype of an input's gradient. An integer or bool input gets one in the compute dtype."""
        return dtype if dtype is not None and dtype in FLOAT_DTYPES else self.compute


@functools.cache
def bits_of(dtype: str) -> int:
    """The size of one element."""
    return int(re.sub(r"\D", "", dtype) or 8)


def describe(program: Program, position: int) -> str:
    return (
        f"{'Input' if position < program.arity else 'Option'} `{program.label(position)}` of `{program.name}`"
    )


def number(program: Program, position: int, value: Any, framework: str) -> float:
    """An operand that is not one of the framework's tensors, as a float."""
    if isinstance(value, numbers.Real | np.bool_):
        return as_float(value)
    other = None if isinstance(value, np.generic) else framework_of(type(value))
    if other not in (None, framework):
        raise GradsmithError(
            f"{describe(program, position)} comes from {other}, and another operand from {framework}: mixed "
            f"frameworks share no gradients.\nConvert them all to one framework first."
        )
    raise GradsmithError(
        f"{describe(program, position)} is a `{type(value).__name__}`.\nPass a tensor or a real number."
    )


def dtypes(program: Program, names: Sequence[str | None]) -> Dtypes:
    """The dtype rule. `names` has each operand's dtype, or None for a number. Options have no say."""
    for position, name in enumerate(names):
        if name is not None and name not in FLOAT_DTYPES and not re.fullmatch(r"bool_?|u?int\d+", name):
            raise GradsmithError(
                f"{describe(program, position)} has the dtype {name}, and ops work on real numbers.\n"
                f"Convert it to an integer or bool dtype, or one of {', '.join(FLOAT_DTYPES)}."
            )
    # The first float input gives the result's dtype. States count last, as they are in the compute dtype.
    states = program.timing.states if program.timing else ()
    inputs = [
        *(name for at, name in enumerate(names[: program.arity]) if at not in states),
        *(names[at] for at in states),
    ]
    floats = [name for name in inputs if name is not None and name in FLOAT_DTYPES]
    compute = "float64" if "float64" in floats else "float32"
    return Dtypes(compute, floats[0] if floats and not program.widens else compute)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """As in NumPy, but sizes may be dynamic. Raises a ValueError if the shapes do not broadcast."""
    distinct = set(shapes) - {()}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    known = np.broadcast_shapes(*(tuple(1 if size == DYNAMIC else size for size in one) for one in distinct))
    dynamic = {axis for one in distinct for axis, size in enumerate(one, -len(one)) if size == DYNAMIC}
    return tuple(
        DYNAMIC if size == 1 and axis in dynamic else size for axis, size in enumerate(known, -len(known))
    )


def one_step(shape: Sequence[Any], axis: int) -> Shape:
    """`shape` with size 1 on the negative `axis`."""
    return (*shape[:axis], 1, *shape[axis:][1:])


def result_shape(program: Program, shapes: Sequence[Shape]) -> Shape:
    try:
        return broadcast(shapes)
    except ValueError:
        raise not_broadcastable(program, shapes) from None


def unknown_rank(program: Program, cause: str) -> GradsmithError:
    return GradsmithError(
        f"`{program.name}` {cause}, and got an input whose number of axes is not known.\n"
        f"Give it a fixed number of axes. Their sizes may stay unknown."
    )


def not_broadcastable(program: Program, shapes: Sequence[Shape]) -> GradsmithError:
    listed = ", ".join(
        f"`{program.label(i)}` {tuple(shape)}" for i, shape in enumerate(shapes[: program.arity])
    )
    return GradsmithError(
        f"The inputs of `{program.name}` have shapes that do not broadcast: {listed}.\n"
        f"Axes line up from the right, as in NumPy. Give a per-channel vector trailing axes of length 1, or "
        f"use a layer with `axis`."
    )


def not_dense(program: Program, position: int, kind: str, conversion: str) -> GradsmithError:
    return GradsmithError(
        f"{describe(program, position)} is {kind}, and ops need dense ones.\nConvert it with {conversion}."
    )


def wrong_dy(program: Program, dy: Any, shape: Sequence[int]) -> GradsmithError:
    what = f"has shape {tuple(dy.shape)} and dtype {dy.dtype}" if hasattr(dy, "dtype") else "is no tensor"
    return GradsmithError(
        f"`{program.name}.vjp` takes `dy` first, and this one (a `{type(dy).__name__}`) {what}.\n"
        f"Pass a real number, or a real tensor of the inputs' framework that broadcasts to the result's "
        f"shape, {tuple(shape)}."
    )


def wrong_dys(program: Program) -> GradsmithError:
    return GradsmithError(
        f"`{program.name}.vjp` needs a `dy` for each of the {len(program.graph.outputs)} result(s) of this "
        f"call.\nPass them as a tuple, with None for a result that is not used."
    )


def option_needs_gradient(program: Program, position: int) -> GradsmithError:
    return GradsmithError(
        f"{describe(program, position)} requires grad, and options get no gradient.\n"
        f"To learn `{program.label(position)}`, make it a positional input. Otherwise detach it."
    )


def warn_if_lost(program: Program, values: Sequence[Any], result: str) -> None:
    """Warns, once, about a number among the inputs that the result's dtype cannot tell from zero."""
    for position, value in enumerate(values[: program.arity]):
        if type(value) is not float or not 0 < abs(value) <= ROUNDS_TO_ZERO[result]:
            continue
        if (position, result) not in (warned := _warned(program.graph)):
            warned.add((position, result))
            warn(
                f"{describe(program, position)} is {value:g}, which rounds to 0 in {result}, the "
                f"result's dtype.\nUse a larger number, or convert the data to a wider dtype first."
            )


@per_graph
def _warned(graph: Graph) -> set[tuple[int, str]]:
    return set()


def unused(dys: Sequence[Any]) -> frozenset[int]:
    return frozenset(index for index, dy in enumerate(dys) if dy is None)


def usage(wanted: Iterable[int], shapes: Sequence[Shape], shape: Shape) -> Usage:
    """All that the operands' `shapes` and the result's `shape` tell backward. A number has the shape ()."""
    # Two dynamic sizes may differ: one of them may be 1.
    is_known = shape != () and DYNAMIC not in shape
    return Usage(
        frozenset(wanted),
        scalar=frozenset(position for position, one in enumerate(shapes) if one == ()),
        full=frozenset(position for position, one in enumerate(shapes) if is_known and one == shape),
    )
