"""Exponents, from and to a float's bits. XLA's `exp2` is inexact, and its arithmetic drops denormals."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def exponent_of(x: Array) -> Array:
    info = np.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{info.bits}") & (2 ** (info.bits - 1) - 1)
    field = bits >> info.nmant
    # A denormal's exponent is the place of its first set bit.
    biased = jnp.where(field == 0, info.nexp + 1 - lax.clz(bits), field)
    whole = (biased + (info.minexp - 1)).astype(x.dtype)
    return jnp.where(bits == 0, -jnp.inf, jnp.where(jnp.isfinite(x), whole, jnp.abs(x)))


def power_of_two(n: Array) -> Array:
    """2 ** n for a whole n. Each half of it is in range even where the result is denormal or infinite."""
    info = np.finfo(n.dtype)
    bias = info.maxexp - 1
    twice_biased = jnp.clip(n.astype(f"int{info.bits}") + 2 * bias, 2, 4 * bias)
    half = twice_biased >> 1
    first, second = (
        lax.bitcast_convert_type(one << info.nmant, n.dtype) for one in (half, twice_biased - half)
    )
    return first * second
