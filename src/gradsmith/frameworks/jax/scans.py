"""A scan's values, as a `lax.scan` of its step."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.frameworks.jax import portable
from gradsmith.runtime.scans.stepping import Stepper


def evaluate(scan: Scan, values: Sequence[Array], compute: str) -> list[Array]:
    """The outputs in the dtype `compute`."""
    whole = portable.broadcast(values, compute)
    like = one_step(whole, scan.axis)

    def on_step(graph: Graph, given: Sequence[Any]) -> list[Array]:
        arrays = [portable.number(value, compute) if type(value) is float else value for value in given]
        return [portable.spread(result, like) for result in portable.evaluate(graph, arrays, compute)]

    stepper, known = Stepper(scan, on_step), dict(zip(scan.inputs, values, strict=True))
    sequences = stepper.sequences(known)

    def step(states: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        return stepper.step({**known, **dict(zip(sequences, slices, strict=True))}, states)

    arrays = (portable.unsplit(known[node], scan.axis) for node in sequences)
    by_step = [jnp.expand_dims(jnp.moveaxis(array, scan.axis, 0), scan.axis) for array in arrays]
    # `lax.scan` refuses a symbolic length as an argument, and takes it from a sequence.
    length = None if by_step else whole.shape[scan.axis]
    states, steps = lax.scan(step, stepper.first(known), by_step, length, scan.is_reversed)
    results = [jnp.moveaxis(jnp.squeeze(one, scan.axis), 0, scan.axis) for one in steps]
    return [
        *(portable.spread(result, whole) for result in results),
        *(states[index] for index in scan.finals),
    ]


def one_step(whole: Array, axis: int) -> Array:
    """An array of the type of one step. Only its type is used, so XLA computes nothing for it."""
    return jnp.sum(whole, axis, keepdims=True)
