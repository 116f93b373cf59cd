"""TensorFlow's gradient hook: it runs any graph under `tf.custom_gradient`."""

import sys
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.ops.parallel_for import pfor

from gradsmith.compiler.differentiate import Usage, differentiate, nonlinear_rule, tangents
from gradsmith.compiler.graph import Graph, Scan
from gradsmith.errors import warn
from gradsmith.frameworks.tensorflow import portable, scans, shapes
from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.frameworks.tensorflow.shapes import Shape
from gradsmith.runtime import operands
from gradsmith.runtime.call import Task
from gradsmith.runtime.portable import Portable


def usage(wanted: Sequence[int]) -> Usage:
    """A usage that says nothing of shapes, so that one backward is right for whatever sizes a graph meets."""
    return Usage(frozenset(wanted))


def run(task: Task, values: Sequence[Tensor]) -> list[Tensor]:
    """The task's outputs, with our gradient. A value is a tensor or a float."""
    in_graph = not tf.executing_eagerly()
    if in_graph:
        # `gradient` may read only this graph's tensors, and a backward graph is handed its forward's.
        values = [value if isinstance(value, float) else tf.identity(value) for value in values]
    constants = task.constants
    # A tape does not tell which gradients it needs, so backward gives all that it can.
    wanted = [
        position
        for position, value in enumerate(values)
        if not isinstance(value, float) and value.dtype.is_floating and position not in constants
    ]
    outlines = [shapes.shape_of(value) for value in values]
    has_tangents = _check_forward_mode(task.graph, wanted, values)
    gradient = _gradient_function(task, wanted, values, outlines)

    def forward(*tensors: Tensor) -> Any:
        # Or a tape would record, and keep, every intermediate.
        stopped = [value if isinstance(value, float) else tf.stop_gradient(value) for value in values]
        shape = shapes.broadcast(outlines)
        if isinstance(task.graph, Scan):
            results = [
                *map(portable.rounded, scans.evaluate(task, task.graph, stopped, shape), task.result_dtypes)
            ]
        else:
            computed = portable.evaluate(task.graph, stopped, task.compute, task.place)
            results = [shapes.spread(portable.rounded(result, task.result), shape) for result in computed]
        return results, gradient

    moving = [values[position] for position in wanted]
    results: list[Tensor] = tf.custom_gradient(forward)(*moving)
    if not in_graph:
        return results
    results[0].op.pfor_converter = partial(_vectorised, task, values)
    return _with_tangents(results, moving, gradient) if has_tangents else results


def _vectorised(task: Task, values: Sequence[Tensor], node: Any) -> list[Any]:
    """The outputs of a custom gradient's node under `tf.vectorized_map`: the task, run on the whole batch.

    TensorFlow 2.22's own conversion of that node drops the gradient, and would give zeros.
    """
    tensors = {at: value for at, value in enumerate(values) if not isinstance(value, float)}
    batched = shapes.lined_up([*map(node.pfor.convert, tensors.values())])
    results = run(task, [*{**dict(enumerate(values)), **dict(zip(tensors, batched, strict=True))}.values()])
    return [*(pfor.wrap(result, True) for result in results), *node.inputs[len(results) :]]


def _with_tangents(results: list[Tensor], inputs: list[Tensor], gradient: Any) -> list[Tensor]:
    """Copies of the results, whose tangents come from `gradient`.

    In a graph, TensorFlow 2.22's `ForwardAccumulator` ignores a custom gradient, and has given them zeros.
    """
    with record.stop_recording():
        copies = [tf.identity(result) for result in results]
    for copy, result in zip(copies, results, strict=True):
        record.record_operation_backprop_only("gradsmith_copy", [copy], [result], lambda dy: [dy])
    record.record_operation_forwardprop_only("gradsmith_op", copies, inputs, gradient, None)
    return copies


def _sum_to(value: Tensor, likes: Sequence[Shape]) -> Tensor:
    return shapes.summed(value, shapes.broadcast(likes))


PORTABLE = Portable(run, _sum_to, portable.rounded)


def dense(dy: Tensor) -> Tensor:
    """`dy` as a dense tensor. A gather's gradient names a row once for each use, and a rule needs the sum."""
    if not isinstance(dy, tf.IndexedSlices):
        return dy
    return tf.math.unsorted_segment_sum(dy.values, dy.indices, dy.dense_shape[0])


def _check_forward_mode(graph: Graph, wanted: list[int], values: Sequence[Tensor]) -> bool:
    """Whether any value has a tangent. A `ForwardAccumulator` transposes backward, so that must be linear."""
    accumulators, _ = forwardprop_util.pack_tangents([values[position] for position in wanted])
    for pairs in accumulators:
        tangents(graph, tuple(wanted[index] for index, _ in pairs if index < len(wanted)))
    return any(accumulators)


def is_called_by(name: str) -> bool:
    """Whether a function of this name is on the stack. TensorFlow has no flag for some of its modes."""
    return any(frame.f_code.co_name == name for frame, _ in traceback.walk_stack(sys._getframe()))


def _warn_of_forward_mode(task: Task) -> None:
    """Warns if an accumulator outside a `tf.function` is transposing a rule that is not linear in `dy`.

    The function was traced before the accumulator saw it, so it is not known which inputs have a tangent.
    """
    culprit = nonlinear_rule(task.program.graph, frozenset(range(task.program.arity)))
    if culprit is not None and is_called_by("_wrap_forward_function_with_jvps"):
        warn(
            f"A `ForwardAccumulator` passes through a `tf.function` that holds `{culprit}`, whose rule is "
            f"not linear in `dy`. A tangent through that op is wrong.\n"
            f"Use reverse mode, or open the accumulator inside the function, where that is checked."
        )


def _gradient_function(
    task: Task, wanted: list[int], values: Sequence[Tensor], outlines: Sequence[Shape]
) -> Any:
    """The function from each `dy` to the gradients at `wanted`. It keeps only the values that it reads."""
    backward = differentiate(task.graph, usage(wanted))
    saved = {
        node: value for node, value in zip(task.graph.inputs, values, strict=True) if backward.reads(node)
    }
    dtypes = [task.compute if isinstance(value, float) else value.dtype.name for value in values]

    def gradient(*dys: Tensor) -> list[Tensor]:
        if not tf.executing_eagerly():
            _warn_of_forward_mode(task)
        given = [dense(dy) for dy in dys]
        own = differentiate(task.graph, usage(wanted)._replace(unused=operands.unused(given)))
        found = PORTABLE.gradients(
            task, own, {**saved, **dict(zip(own.dys, given, strict=True))}, outlines, dtypes
        )
        return [found[position] for position in wanted]

    return gradient
