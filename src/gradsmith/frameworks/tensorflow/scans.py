"""A scan's values, as a `tf.while_loop` of its step."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.frameworks.tensorflow import portable, shapes
from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.runtime.call import Task
from gradsmith.runtime.scans.stepping import Stepper


def evaluate(task: Task, scan: Scan, values: Sequence[Tensor], shape: shapes.Shape) -> list[Tensor]:
    """The outputs in the compute dtype."""
    one, rank = shapes.one_step(shape, scan.axis), shape.static.rank
    length = shape.sizes()[scan.axis] if shape.static[scan.axis] is None else shape.static[scan.axis]

    def on_step(graph: Graph, given: Sequence[Any]) -> list[Tensor]:
        return [
            shapes.spread(result, one) for result in portable.evaluate(graph, given, task.compute, task.place)
        ]

    stepper, known = Stepper(scan, on_step), dict(zip(scan.inputs, values, strict=True))
    sequences = stepper.sequences(known)

    def at(sequence: Tensor, time: Tensor) -> Tensor:
        # A length that was not known may turn out to be 1.
        return tf.gather(sequence, [tf.minimum(time, tf.shape(sequence)[scan.axis] - 1)], axis=scan.axis)

    def step(count: Tensor, states: list[Tensor], arrays: list[Any]) -> Any:
        time = length - 1 - count if scan.is_reversed else count
        states, results = stepper.step(
            {**known, **{node: at(known[node], time) for node in sequences}}, states
        )
        return count + 1, states, [array.write(time, y) for array, y in zip(arrays, results, strict=True)]

    def stacked(arrays: list[Any]) -> list[Tensor]:
        order = [*range(1, rank)]
        order.insert(rank + scan.axis, 0)
        return [tf.transpose(tf.squeeze(array.stack(), scan.axis), order) for array in arrays]

    def nothing() -> list[Tensor]:
        return [tf.zeros(shape.sizes(), task.compute)] * scan.sequences

    states = stepper.first(known)
    if shape.static[scan.axis] == 0:
        results = nothing()
    else:
        empty = [
            tf.TensorArray(task.compute, length, element_shape=one.static) for _ in range(scan.sequences)
        ]
        _, states, arrays = tf.while_loop(
            lambda count, *_: count < length, step, (tf.constant(0), states, empty), maximum_iterations=length
        )
        results = (
            stacked(arrays) if type(length) is int else tf.cond(length > 0, lambda: stacked(arrays), nothing)
        )
    return [*(tf.ensure_shape(y, shape.static) for y in results), *(states[index] for index in scan.finals)]
