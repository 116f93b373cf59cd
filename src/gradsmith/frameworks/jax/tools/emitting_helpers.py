"""The helpers of a module emitted for JAX. gradsmith copies them as text, and never imports this."""

import numbers
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradsmith.frameworks.jax.portable import (
    _divisor,
    _hidden,
    _widened,
    broadcast,
    deciding_dtypes,
    number,
    rounded,
    spread,
    summed,
)
from gradsmith.language.state import FLOAT_DTYPES


class Operands:
    """A call's inputs and options as float arrays, and the dtypes of its arithmetic and its result."""

    def __init__(self, inputs: list[Any], options: dict[str, Any]):
        values = [_array_or_float(value) for value in inputs]
        floats = [name for name in deciding_dtypes(values, len(values)) if name and name in FLOAT_DTYPES]
        self.compute = "float64" if "float64" in floats else "float32"
        self.result = floats[0] if floats else "float32"
        self.values = [self._float_array(value) for value in values]
        for name, value in options.items():
            refusal = ValueError(f"Option `{name}` must be a scalar that needs no gradient.")
            array = self._float_array(_array_or_float(value))
            if array.ndim:
                raise refusal
            is_traced = isinstance(array, jax.core.Tracer)
            self.values.append(_without_derivative(lambda x: x, refusal)(array) if is_traced else array)

    def _float_array(self, value: Any) -> Any:
        if isinstance(value, float):
            return number(value, self.compute)
        return value if value.dtype.name in FLOAT_DTYPES else value.astype(self.compute)


def _array_or_float(value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return float(value)
    if not hasattr(value, "dtype") or jnp.iscomplexobj(value):
        raise TypeError(f"Expected a real array or a number, and got {value!r}.")
    return jnp.asarray(value)


def draw(operands: Operands, likes: Sequence[Sequence[int]], key: Any) -> None:
    """Adds uniform noise for each of `likes`, in the shape of the operands at those positions."""
    if key is None:
        raise TypeError("This op draws noise, so pass a new random key on each call, as `key=`.")
    for own, like in zip(jax.random.split(key, len(likes)), likes, strict=True):
        shape = jnp.broadcast_shapes(*(operands.values[position].shape for position in like))
        operands.values.append(jax.random.uniform(own, shape, operands.compute))


def run(
    operands: Operands, forward: Callable[..., Any], backward: Callable[..., Any], saved: Sequence[int]
) -> Any:
    """`forward` of the operands, with `backward` as its gradient, which reads the operands at `saved`."""
    return _with_rule(forward, backward, saved, operands.compute, operands.result)(*operands.values)


@cache
def _with_rule(forward: Any, backward: Any, saved: Sequence[int], compute: str, result: str) -> Any:
    @jax.custom_vjp
    def function(*arrays: Array) -> list[Array]:
        wide = [_widened(array, compute) for array in arrays]
        like = broadcast(wide, compute)
        return [rounded(spread(y, like), result) for y in _evaluate(forward, compute, *wide)]

    def gradients(arrays: Sequence[Array], dys: Sequence[Array | None]) -> tuple[Array | None, ...]:
        wide = [_widened(array, compute) for array in arrays]
        given = [*(None if dy is None else _widened(dy, compute) for dy in dys), *(wide[i] for i in saved)]
        found = _evaluate(backward, compute, wide, *given) if any(dy is not None for dy in dys) else []
        found += [None] * (len(arrays) - len(found))
        pairs = zip(found, arrays, strict=True)
        return tuple(None if dx is None else rounded(dx, x.dtype.name) for dx, x in pairs)

    def saving(*primals: Any) -> Any:
        arrays = [primal.value for primal in primals]
        return function(*arrays), arrays

    def pullback(arrays: Sequence[Array], dys: Sequence[Any]) -> Any:
        return first_order(arrays, [None if isinstance(dy, SymbolicZero) else dy for dy in dys])

    first_order = _without_derivative(
        gradients, NotImplementedError("This op has first-order gradients only.")
    )
    function.defvjp(saving, pullback, symbolic_zeros=True)
    return jax.jit(function, inline=True)


def _evaluate(formula: Any, compute: str, *arguments: Any) -> Any:
    """Runs a formula with `fence` and `divisor`, through which XLA cannot see.

    It would regroup arithmetic, so that forward and backward could disagree on a condition.
    """
    # LLVM drops the addition of this once XLA is done.
    nothing = _hidden(number(-0.0, compute))
    with jax.numpy_rank_promotion("allow"):
        return formula(lambda x: _hidden(number(x, compute)), lambda x: x + nothing, _divisor, *arguments)


def _without_derivative(function: Callable[..., Any], error: Exception) -> Any:
    def refuse(values: Any, directions: Any) -> NoReturn:
        raise type(error)(*error.args)

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded


def or_zeros(*dys: Array | None) -> list[Array]:
    """The gradients, with zeros for each result that is not used."""
    used = next(dy for dy in dys if dy is not None)
    return [jnp.zeros_like(used) if dy is None else dy for dy in dys]


def sum_to(term: Array, like: Array, *arrays: Array) -> Array:
    """`term`, in the shape of `like`, summed to the shape that `arrays` broadcast to."""
    return summed(spread(term, like), broadcast(arrays, like.dtype.name))


def deciding_dtypes_for_one_input(values: Sequence[Any], arity: int) -> list[str | None]:
    return [None if isinstance(value, float) else value.dtype.name for value in values]


def rounded_for_one_input(value: Array, dtype: str) -> Array:
    return value.astype(dtype)
