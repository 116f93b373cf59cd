"""The back end for NumPy arrays and plain numbers. It runs the reference evaluator, and has no tape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsmith.compiler.evaluate import evaluate
from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call, Task
from gradsmith.runtime.entry import Entry
from gradsmith.runtime.portable import Portable
from gradsmith.runtime.scans.stepping import Stepper

Array = NDArray[Any]


def _run(task: Task, values: Sequence[Any]) -> list[Array]:
    shape = operands.broadcast([np.shape(value) for value in values])
    if isinstance(scan := task.graph, Scan):
        step = operands.one_step(shape, scan.axis)
        stepper = Stepper(scan, lambda graph, given: _whole(graph, given, task.compute, step))
        results = stepper.run(
            values, shape[scan.axis], lambda steps: np.concatenate(steps or [np.empty(shape)], scan.axis)
        )
    else:
        results = _whole(task.graph, values, task.compute, shape)
    return [*map(_rounded, results, task.result_dtypes)]


def _whole(graph: Graph, values: Sequence[Any], compute: str, shape: operands.Shape) -> list[Array]:
    return [np.broadcast_to(result, shape) for result in evaluate(graph, values, compute)]


def _sum_to(value: Array, shapes: Sequence[operands.Shape]) -> Array:
    shape = operands.broadcast(shapes)
    if value.shape == shape:
        return value
    lead = value.ndim - len(shape)
    axes = (*range(lead), *(lead + axis for axis, size in enumerate(shape) if size == 1))
    # NumPy adds along outer axes one by one, which float32 is too short for.
    return np.asarray(value.sum(axes, dtype=np.float64)).reshape(shape)


def _rounded(value: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(value, dtype)


class _NumPy(Entry):
    name = "numpy"
    portable = Portable(_run, _sum_to, _rounded)

    def check(self, program: Program, given: Sequence[Any]) -> Call:
        """With no array in sight, NumPy's scalars take that part, or else Python's numbers do, as float64."""
        inputs = list(given[: program.arity])
        kinds = (np.ndarray, np.generic)
        kind = next((kind for kind in kinds if any(isinstance(value, kind) for value in inputs)), float)
        for position, value in enumerate(inputs if kind is not np.ndarray else ()):
            number = operands.number(program, position, value, self.name)
            if kind is float or isinstance(value, np.generic):
                inputs[position] = np.asarray(number if kind is float else value)
        return super().check(program, [*inputs, *given[program.arity :]])._replace(extra=kind)

    def returned(self, call: Call, tensor: Array) -> Any:
        """A copy, of the same kind as the inputs."""
        array = np.array(tensor)
        return array if call.extra is np.ndarray else array.item() if call.extra is float else array[()]

    def tensor(self, value: Any) -> Array | None:
        return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None

    def operand(self, program: Program, position: int, value: Any) -> Array | None:
        if isinstance(value, np.ma.MaskedArray):
            raise GradsmithError(
                f"{operands.describe(program, position)} is a masked array, and the op would lose its "
                f"mask.\nPass `array.filled(value)`."
            )
        return value if isinstance(value, np.ndarray) else None

    def dtype_of(self, tensor: Array) -> str:
        return str(tensor.dtype.name)

    def noise(self, call: Call) -> list[Array]:
        # Cut to the dtype's precision, since rounding could give 1.
        steps = 2.0 ** (np.finfo(call.dtypes.compute).nmant + 1)
        return [np.floor(np.random.random(shape) * steps) / steps for shape in call.noise_shapes]

    def upstream(self, call: Call, dy: Array | float) -> Array:
        return np.broadcast_to(dy, call.shape)

    def gradients(
        self, call: Call, values: Sequence[Any], dys: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        with np.errstate(all="ignore"):
            return super().gradients(call, values, dys)

    def path(self, call: Call) -> str:
        return (
            "portable, because NumPy runs the reference evaluator. It has no tape, so it saves nothing itself"
        )


ENTRY = _NumPy()
