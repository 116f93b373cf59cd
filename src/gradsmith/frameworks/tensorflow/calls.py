"""Ops on TensorFlow's tensors and variables."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.plan import plan
from gradsmith.frameworks.tensorflow import general, portable, shapes, tensors
from gradsmith.frameworks.tensorflow.portable import Tensor
from gradsmith.language.definition import Definition
from gradsmith.runtime import explain as explaining
from gradsmith.runtime import operands

Function = TypeVar("Function", bound=Callable[..., Any])


def _as_written(function: Function) -> Function:
    """Or, inside `tf.function`, AutoGraph would rewrite our compiler and the user's op."""
    # `do_not_convert` sets this mark on a wrapper, whose frame would take the blame for our warnings.
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


@_as_written
def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    this = tensors.checked(*definition.bind(args, kwargs))
    operands.warn_if_lost(this.program, this.values, this.dtypes.result)
    return general.run(this.task, this.with_noise())[0]


@_as_written
def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    this = tensors.checked(*definition.bind(args, kwargs))
    task = this.task
    backward = task.backward(this.wanted())
    known = dict(
        zip((*backward.dys, *task.graph.inputs), (_checked_dy(this, dy), *this.with_noise()), strict=True)
    )
    gradients = general.gradients(task, backward, known, this.shapes)
    return tuple(
        None if gradient is None else portable.rounded(gradient, this.dtypes.of_gradient(x.dtype.name))
        for gradient, x in zip(gradients[: this.program.arity], this.values, strict=False)
    )


@_as_written
def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    this = tensors.checked(*definition.bind(args, kwargs))
    own = [tensors.listed(shape.static) for shape in this.shapes]
    widths = [0 if isinstance(value, float) else value.dtype.size for value in this.values]
    widths += [tf.as_dtype(this.dtypes.compute).size] * len(this.program.noise)
    sizes = [
        width * math.prod(size for size in shape if isinstance(size, int))
        for width, shape in zip(widths, own, strict=True)
    ]
    path = "portable, because TensorFlow runs its own operators. `jit_compile=True` fuses them"
    if this.shape.dynamic is not None:
        path += ". The bytes above count an unknown size as 1"
    planned = plan(this.program.graph, Usage(frozenset(this.wanted())))
    return explaining.explain(
        this.program, planned, own, sizes, this.dtypes, tensors.listed(this.shape.static), path
    )


def is_traced(tensor: Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(tensor))


def _checked_dy(this: tensors.Call, dy: Any) -> Tensor:
    given = portable.number(dy, this.dtypes.compute) if isinstance(dy, int | float) else general.dense(dy)
    if tensors.is_dense(given):
        tensor = tf.convert_to_tensor(given)
        if tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool:
            try:
                return shapes.spread(tensor, this.shape)
            except (ValueError, tf.errors.InvalidArgumentError):
                pass
    raise operands.wrong_dy(this.program, dy, tensors.listed(this.shape.static))
