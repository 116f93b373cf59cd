"""The time axis of a call of a scan.

Callers give and get states in the shape of one step. Inside, a state has a time axis of size 1, so that it
broadcasts with the sequences like any other operand.
"""

from collections.abc import Sequence
from typing import Any

from gradsmith.compiler.graph import Scan
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.runtime import operands
from gradsmith.runtime.backend import Backend
from gradsmith.runtime.call import Call
from gradsmith.runtime.portable import Tensor


def fitted(backend: Backend, program: Program, values: Sequence[Any]) -> tuple[Program, list[Any]]:
    """The program that scans along the right axis, and the operands with that axis in each state."""
    assert program.timing is not None
    states, axis, _ = program.timing
    shapes = [backend.shape_of(0.0 if at in states else value) for at, value in enumerate(values)]
    try:
        sizes = backend.sizes(backend.broadcast(shapes))
    except ValueError:
        raise _lengths_differ(program, [*map(backend.sizes, shapes)]) from None
    if any(size is ... for size in sizes):
        raise operands.unknown_rank(program, "is a scan")
    if not -len(sizes) <= axis < len(sizes):
        raise GradsmithError(
            f"`{program.name}` scans along `axis={axis}`, and its inputs have the shape {sizes}.\n"
            f"Pass the number of their time axis as `axis`. For a single step, call `{program.name}.step`."
        )
    axis = axis % len(sizes) - len(sizes)
    step = (*sizes[:axis], *sizes[axis:][1:])
    for position in states:
        own = backend.sizes(backend.shape_of(values[position]))
        pairs = zip(own[::-1], step[::-1], strict=False)
        if len(own) > len(step) or any(type(a) is type(b) is int and a not in (1, b) for a, b in pairs):
            raise GradsmithError(
                f"The state `{program.label(position)}` of `{program.name}` has the shape {own}, and one "
                f"step has {step}.\nPass a state that broadcasts to one step. It has no time axis."
            )
    timed = [with_time(backend, value, axis) if at in states else value for at, value in enumerate(values)]
    return program.with_time_axis(axis), timed


def with_time(backend: Backend, value: Any, axis: int) -> Any:
    """The value with a time axis of size 1. It needs none if all its axes follow the time axis."""
    return value[_index(None, axis)] if len(backend.sizes(backend.shape_of(value))) >= -axis else value


def without_time(backend: Backend, tensor: Tensor, axis: int) -> Tensor:
    return tensor[_index(0, axis)] if len(backend.sizes(backend.shape_of(tensor))) >= -axis else tensor


def clock(backend: Backend, call: Call, scan: Scan) -> Tensor:
    """Zeros, with the time axis of the call and size 1 on the others."""
    rank = len(backend.sizes(call.shape))
    return backend.upstream(call, 0.0)[
        tuple(slice(None if axis == scan.axis else 1) for axis in range(-rank, 0))
    ]


def _index(at: int | None, axis: int) -> tuple[Any, ...]:
    return (..., at, *[slice(None)] * (-1 - axis))


def _lengths_differ(program: Program, shapes: Sequence[operands.Shape]) -> GradsmithError:
    assert program.timing is not None
    inputs = [at for at in range(program.arity) if at not in program.timing.states]
    return GradsmithError(
        f"The inputs of `{program.name}` have shapes that do not broadcast: "
        f"{', '.join(f'`{program.label(at)}` {shapes[at]}' for at in inputs)}.\n"
        f"Sequences need the same length. An input that all steps share has size 1 on the time axis, or "
        f"lacks it, and axes line up from the right."
    )
