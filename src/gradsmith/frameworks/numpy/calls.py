"""Ops on NumPy arrays, and on plain numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsmith.compiler.differentiate import Stage, differentiate
from gradsmith.compiler.evaluate import evaluate
from gradsmith.compiler.plan import plan
from gradsmith.errors import GradsmithError
from gradsmith.language.definition import Definition
from gradsmith.runtime import explain as explaining
from gradsmith.runtime import operands

_PATH = "portable, because NumPy runs the reference evaluator. It has no tape, so it saves nothing itself"


class _Call:
    def __init__(self, definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]):
        program, given = definition.bind(args, kwargs)
        values = [
            value if isinstance(value, np.ndarray) else operands.number(program, position, value, "numpy")
            for position, value in enumerate(given)
        ]
        for position, value in enumerate(values):
            if isinstance(value, np.ma.MaskedArray):
                raise GradsmithError(
                    f"{operands.describe(program, position)} is a masked array, and the op would lose its "
                    f"mask.\nPass `array.filled(value)`."
                )
        # With no array in sight, NumPy's scalars take that part, or else Python's numbers do, as float64.
        inputs = given[: program.arity]
        self.is_scalar = not any(isinstance(value, np.ndarray) for value in inputs)
        self.is_python = self.is_scalar and not any(isinstance(value, np.generic) for value in inputs)
        for position, value in enumerate(inputs):
            if self.is_python or (self.is_scalar and isinstance(value, np.generic)):
                values[position] = np.asarray(values[position] if self.is_python else value)

        self.program, self.values = program, values
        self.names = [value.dtype.name if isinstance(value, np.ndarray) else None for value in values]
        self.dtypes = operands.dtypes(program, self.names)
        self.shapes = [np.shape(value) for value in values]
        self.shape = operands.result_shape(program, self.shapes)
        self.shapes = operands.with_noise(program, self.shapes)
        wanted = [position for position in range(program.arity) if self.names[position]]
        self.usage = operands.usage(wanted, self.shapes, self.shape)

    def shape_of(self, positions: Sequence[int]) -> tuple[int, ...]:
        return np.broadcast_shapes(*(self.shapes[position] for position in positions))

    def with_noise(self) -> list[Any]:
        operands.warn_if_lost(self.program, self.values, self.dtypes.result)
        # Cut to the dtype's precision, since rounding could give 1.
        steps = 2.0 ** (np.finfo(self.dtypes.compute).nmant + 1)
        noise = [
            np.floor(np.random.random(shape) * steps) / steps for shape in self.shapes[len(self.values) :]
        ]
        return [*self.values, *noise]

    def finished(self, value: NDArray[Any], dtype: str) -> Any:
        """A copy in `dtype`, of the same kind as the inputs."""
        with np.errstate(all="ignore"):
            array = np.array(value, dtype=dtype)
        return array.item() if self.is_python else array[()] if self.is_scalar else array


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    this = _Call(definition, args, kwargs)
    (result,) = evaluate(this.program.graph, this.with_noise(), this.dtypes.compute)
    return this.finished(np.broadcast_to(result, this.shape), this.dtypes.result)


def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    this = _Call(definition, args, kwargs)
    graph = this.program.graph
    backward = differentiate(graph, this.usage)

    def run_stage(stage: Stage, values: list[Any]) -> list[Any]:
        shape = np.broadcast_shapes(*map(np.shape, values))
        results = evaluate(stage.graph, values, this.dtypes.compute)
        return [
            _sum_to(np.broadcast_to(result, shape), this.shape_of(like))
            for result, (_, like) in zip(results, stage.sums, strict=True)
        ]

    known = {
        backward.dys[0]: _checked_dy(this, dy),
        **dict(zip(graph.inputs, this.with_noise(), strict=True)),
    }
    with np.errstate(all="ignore"):
        gradients = backward.run(known, run_stage)[: this.program.arity]
    return tuple(
        None if gradient is None else this.finished(gradient, this.dtypes.of_gradient(name))
        for gradient, name in zip(gradients, this.names, strict=False)
    )


def explain(
    definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any], path: str | None = _PATH
) -> str:
    this = _Call(definition, args, kwargs)
    sizes = [getattr(value, "nbytes", 0) for value in this.values]
    sizes += [
        math.prod(shape) * np.dtype(this.dtypes.compute).itemsize for shape in this.shapes[len(sizes) :]
    ]
    planned = plan(this.program.graph, this.usage)
    return explaining.explain(this.program, planned, this.shapes, sizes, this.dtypes, this.shape, path)


def _checked_dy(this: _Call, dy: Any) -> NDArray[Any]:
    if isinstance(dy, np.ndarray | np.generic | int | float) and np.can_cast(
        np.asarray(dy).dtype, float, "same_kind"
    ):
        try:
            return np.broadcast_to(dy, this.shape)
        except ValueError:
            pass
    raise operands.wrong_dy(this.program, dy, this.shape)


def _sum_to(value: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if value.shape == shape:
        return value
    lead = value.ndim - len(shape)
    axes = (*range(lead), *(lead + axis for axis, size in enumerate(shape) if size == 1))
    # NumPy adds along outer axes one by one, which float32 is too short for.
    return np.asarray(value.sum(axes, dtype=np.float64)).reshape(shape)
