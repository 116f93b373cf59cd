"""Runs any graph under `tf.custom_gradient`.

Its backward is a graph too, run the same way, so derivatives of every order come from our rules and never
from TensorFlow's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util

from gradsmith.compiler.differentiate import Backward, Stage, Usage, differentiate, tangents
from gradsmith.compiler.graph import Graph, Node
from gradsmith.frameworks.tensorflow import portable, shapes
from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.frameworks.tensorflow.shapes import Shape


@dataclass(frozen=True)
class Task:
    graph: Graph
    compute: str
    result: str
    # As forward found it: the backward of a compiled function is traced outside it, and compiled too.
    for_xla: bool
    # The options and the noise, which get no gradient of any order.
    fixed: frozenset[Node]

    def backward(self, wanted: Sequence[int]) -> Backward:
        # With nothing said of shapes, one backward is right for whatever sizes a graph meets.
        return differentiate(self.graph, Usage(frozenset(wanted)))


def run(task: Task, values: Sequence[Tensor]) -> list[Tensor]:
    """A value is a tensor or a float."""
    inputs = task.graph.inputs
    # A tape does not tell which gradients it needs, so backward gives all that it can.
    wanted = [
        position
        for position, value in enumerate(values)
        if not isinstance(value, float) and value.dtype.is_floating and inputs[position] not in task.fixed
    ]
    own = [shapes.shape_of(value) for value in values]
    _check_forward_mode(task.graph, wanted, values)

    def forward(*tensors: Tensor) -> Any:
        # Or a tape would record, and keep, every intermediate.
        stopped = [value if isinstance(value, float) else tf.stop_gradient(value) for value in values]
        results = portable.evaluate(task.graph, stopped, task.compute, task.for_xla)
        shape = shapes.broadcast(own)
        results = tuple(shapes.spread(portable.rounded(result, task.result), shape) for result in results)
        return list(results), _gradient_function(task, wanted, values, own)

    results: list[Tensor] = tf.custom_gradient(forward)(*(values[position] for position in wanted))
    return results


def gradients(
    task: Task, backward: Backward, known: Mapping[Node, Tensor], own: Sequence[Shape]
) -> list[Tensor]:
    """For each input, of the shapes `own`: None, or a gradient in the compute dtype."""

    def run_stage(stage: Stage, values: list[Tensor]) -> list[Tensor]:
        results = run(replace(task, graph=stage.graph, result=task.compute), values)
        return [
            shapes.summed(result, shapes.broadcast(own[position] for position in like))
            for result, (_, like) in zip(results, stage.sums, strict=True)
        ]

    return backward.run(dict(known), run_stage)


def dense(dy: Tensor) -> Tensor:
    """The gradient of a gather names a row once for each use. A rule has to see their sum."""
    if not isinstance(dy, tf.IndexedSlices):
        return dy
    return tf.math.unsorted_segment_sum(dy.values, dy.indices, dy.dense_shape[0])


def _check_forward_mode(graph: Graph, wanted: list[int], values: Sequence[Tensor]) -> None:
    """A `ForwardAccumulator` transposes backward, which is right only if that is linear in `dy`."""
    accumulators, _ = forwardprop_util.pack_tangents([values[position] for position in wanted])
    for pairs in accumulators:
        tangents(graph, tuple(wanted[index] for index, _ in pairs if index < len(wanted)))


def _gradient_function(task: Task, wanted: list[int], values: Sequence[Tensor], own: Sequence[Shape]) -> Any:
    """It holds on to only those values that backward reads."""
    backward = task.backward(wanted)
    saved = {
        node: value for node, value in zip(task.graph.inputs, values, strict=True) if backward.reads(node)
    }
    dtypes = [values[position].dtype for position in wanted]

    def gradient(*dys: Tensor) -> list[Tensor]:
        given = [dense(dy) for dy in dys]
        like = next((dy for dy in given if dy is not None), None)
        if like is None:
            return [None] * len(wanted)
        filled = [tf.zeros_like(like) if dy is None else dy for dy in given]
        found = gradients(task, backward, {**saved, **dict(zip(backward.dys, filled, strict=True))}, own)
        return [
            None if found[position] is None else portable.rounded(found[position], dtype)
            for position, dtype in zip(wanted, dtypes, strict=True)
        ]

    return gradient
