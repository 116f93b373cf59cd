"""A graph's values, as generated source in JAX's own operators, for XLA to fuse."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec, reshard

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.frameworks.jax.dialect import DIALECT
from gradsmith.frameworks.jax.floats import exponent_of, power_of_two
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime.fences import fenced, mended_for_xla

_FENCED = fenced(DIALECT)
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7}


def number(value: float, dtype: str) -> Any:
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(dtype)


def evaluate(graph: Graph, values: Sequence[Array], compute: str) -> list[Array]:
    """The outputs in the dtype `compute`, each of the type that all the values broadcast to."""
    widened = [_widened(value, compute) for value in values]
    # Adding this changes nothing, and LLVM drops it once XLA has done its rewriting.
    nothing = _hidden(number(-0.0, compute))
    with jax.numpy_rank_promotion("allow"):
        results = _function(graph)(
            lambda value: _hidden(number(value, compute)), lambda value: value + nothing, *widened
        )
    like = broadcast(widened, compute)
    return [spread(result, like) for result in results]


@per_graph
def _function(graph: Graph) -> Callable[..., tuple[Array, ...]]:
    scope = {
        "jnp": jnp,
        "lax": lax,
        "reduced": reduced,
        "divisor": _divisor,
        "exponent_of": exponent_of,
        "power_of_two": power_of_two,
    }
    return source.function(mended_for_xla(graph, _FENCED), _FENCED, scope, ["number", "fence"])


def reduced(kind: str, value: Array, axes: tuple[int, ...], group: int | None, frame: Sequence[Any]) -> Array:
    """The sum or the amax of each run of `value`, in a graph whose inputs have the shapes `frame`."""
    if not axes:
        return value
    shape = jnp.broadcast_shapes(*frame)
    along = tuple(size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape)))
    value = spread(value, jnp.zeros(along, value.dtype))
    neutral = 0 if kind == "sum" else -np.inf

    def over(value: Array, axes: tuple[int, ...]) -> Array:
        if kind == "sum":
            return jnp.sum(value, axes, keepdims=True)
        # XLA's own maximum may drop a NaN.
        largest = jnp.max(value, axes, keepdims=True, initial=neutral)
        return jnp.where(jnp.isnan(value).any(axes, keepdims=True), np.nan, largest)

    if group is None:
        return over(value, axes)
    last, length = jnp.moveaxis(unsplit(value, axes[0]), axes[0], -1), shape[axes[0]]
    group = min(group, max(length, 1)) if isinstance(length, int) else group
    padded = jnp.pad(last, [(0, 0)] * (last.ndim - 1) + [(0, -length % group)], constant_values=neutral)
    runs = padded.reshape(*last.shape[:-1], padded.shape[-1] // group, group)
    repeated = jnp.broadcast_to(over(runs, (-1,)), runs.shape).reshape(padded.shape)
    return jnp.moveaxis(repeated[..., :length], -1, axes[0])


def unsplit(value: Array, axis: int) -> Array:
    """`value` with all of this axis on each device. Explicit sharding cannot pad or scan a split axis."""
    sharding = jax.typeof(value).sharding
    parts = [*sharding.spec]
    if parts[axis] is None:
        return value
    parts[axis] = None
    whole: Array = reshard(value, sharding.update(spec=PartitionSpec(*parts)))  # type: ignore[no-untyped-call]
    return whole


def spread(value: Array, like: Array) -> Array:
    """`value` broadcast against `like`: in shape, in sharding, and over the devices of a `shard_map`."""
    own, other = jax.typeof(value), jax.typeof(like)
    if own.shape == other.shape and own.sharding.spec != other.sharding.spec:
        # Between equal shapes, `where` wants equal shardings.
        parts = (a or b for a, b in zip(own.sharding.spec, other.sharding.spec, strict=True))
        split = (own if any(own.sharding.spec) else other).sharding.update(spec=PartitionSpec(*parts))  # type: ignore[no-untyped-call]
        value, like = reshard((value, like), split)  # type: ignore[no-untyped-call]
    return value if own == other else jnp.where(True, value, like)


def broadcast(values: Sequence[Array], dtype: str) -> Array:
    """Any array of the type that the values broadcast to."""
    return reduce(spread, [jnp.asarray(value, dtype) for value in values]) if values else jnp.zeros((), dtype)


def summed(value: Array, like: Array) -> Array:
    """The reverse of `spread`: `value` summed to the type of `like`."""
    if jax.typeof(value) == jax.typeof(like):
        return value
    total: Array = jax.vjp(lambda small: spread(small, value), like)[1](value)[0]
    return total


def rounded(value: Array, dtype: str) -> Array:
    """`value` in `dtype`, rounded once."""
    if value.dtype == jnp.float64 and dtype in _MANTISSA_BITS:
        # XLA goes through float32, which can land on a tie between two halves. A value cut to 13 bits, with
        # the last one set if any were lost, stays on its side of the tie.
        exact = lax.stop_gradient(value)
        bits = exact.view(jnp.int64)
        lost = bits & (2**40 - 1)
        odd = ((bits - lost) | (jnp.sign(lost) << 40)).view(jnp.float64)
        value -= jnp.where(jnp.isfinite(exact), exact - odd, 0)
    return value.astype(dtype)


def _widened(value: Array, compute: str) -> Array:
    """An operand in the compute dtype."""
    wide = jnp.asarray(value, compute)
    # It may be a constant of the caller's `jit`.
    wide = wide if wide.ndim else _hidden(wide)
    if value.dtype.name not in _MANTISSA_BITS:
        return wide
    # XLA may hand over a half that it never rounded, in one of forward and backward and not in the other.
    return lax.reduce_precision(wide, np.finfo(compute).nexp, _MANTISSA_BITS[value.dtype.name])


def _hidden(constant: Any) -> Any:
    """The constant, hidden from XLA. XLA would regroup constants, and drop `+ 0`, which changes -0.0."""
    return lax.optimization_barrier(constant)  # type: ignore[no-untyped-call]


def _divisor(divisor: Array, dividend: Array) -> Array:
    return jnp.where(dividend == dividend, divisor, dividend)


def deciding_dtypes(values: Sequence[Any], arity: int) -> list[str | None]:
    """Each operand's dtype, or None for a number.

    A Python float that a transform has made an array is still a number, unless no other input is a float.
    """
    names = [None if isinstance(value, float) else value.dtype.name for value in values]
    floats = [position for position in range(arity) if names[position] in FLOAT_DTYPES]
    weak = [position for position in floats if values[position].weak_type and not values[position].ndim]
    return names if weak == floats else [None if i in weak else name for i, name in enumerate(names)]
