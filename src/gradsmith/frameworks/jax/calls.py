"""Ops on JAX arrays."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.plan import plan
from gradsmith.frameworks.jax import arrays, general, portable
from gradsmith.language.definition import Definition
from gradsmith.runtime import explain as explaining
from gradsmith.runtime import operands


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Array:
    this = arrays.checked(definition, args, kwargs)
    operands.warn_if_lost(this.program, this.values, this.dtypes.result)
    return general.run(this.task, this.arrays())[0]


def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    this = arrays.checked(definition, args, kwargs)
    values, compute = this.arrays(), this.dtypes.compute
    upstream = portable.spread(_checked_dy(this, dy).astype(compute), portable.broadcast(values, compute))
    gradients = general.gradients(this.task, this.wanted(), [upstream], values)
    return tuple(
        None if gradient is None else portable.rounded(gradient, this.dtypes.of_gradient(x.dtype.name))
        for gradient, x in zip(gradients[: this.program.arity], values, strict=False)
    )


def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    this = arrays.checked(definition, args, kwargs)
    widths = [0 if isinstance(value, float) else value.dtype.itemsize for value in this.values]
    widths += [jnp.dtype(this.dtypes.compute).itemsize] * len(this.program.noise)
    sizes = [width * math.prod(shape) for width, shape in zip(widths, this.shapes, strict=True)]
    planned = plan(this.program.graph, Usage(frozenset(this.wanted())))
    path = "portable, because XLA fuses JAX's own operators. Under `jit` it also chooses what to keep"
    return explaining.explain(this.program, planned, this.shapes, sizes, this.dtypes, this.shape, path)


def is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


def _checked_dy(this: arrays.Call, dy: Any) -> Array:
    array = portable.number(dy, this.dtypes.compute) if isinstance(dy, int | float) else arrays.as_array(dy)
    if array is not None and jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        try:
            return jnp.broadcast_to(array, this.shape)
        except (TypeError, ValueError):
            pass
    raise operands.wrong_dy(this.program, dy, this.shape)
