"""Ops under `jax.jit`, against hand-written `custom_vjp` functions: `python -m benchmarks.jax_ops`."""

import jax
import jax.numpy as jnp
import numpy as np

import gradsmith as gs
from benchmarks import timing

SHAPES = {"64K": (64, 1024), "1M": (1024, 1024)}


def by_hand(forward, backward):
    """`backward` takes `dy` and the inputs."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *inputs: (forward(*inputs), inputs), lambda inputs, dy: backward(dy, *inputs))
    return function


@gs.op
def swish(x, beta):
    return x * gs.sigmoid(beta * x)


def swish_rule(dy, x, beta):
    gate = gs.sigmoid(beta * x)
    shared = dy * x * gate * (1 - gate)
    return dy * gate + shared * beta, shared * x


def swish_backward(dy, x, beta):
    gate = jax.nn.sigmoid(beta * x)
    shared = dy * x * gate * (1 - gate)
    return dy * gate + shared * beta, (shared * x).sum(0)


SWISH_BY_HAND = by_hand(lambda x, beta: x * jax.nn.sigmoid(beta * x), swish_backward)
# The op, its peer, and whether it takes a vector along the last axis.
CASES = {
    "sign_ste": (
        gs.ops.sign_ste,
        by_hand(lambda x: jnp.where(x >= 0, 1.0, -1.0), lambda dy, x: (jnp.where(abs(x) <= 1, dy, 0),)),
        False,
    ),
    "lower_bound": (
        lambda x: gs.ops.lower_bound(x, 0.11),
        by_hand(lambda x: jnp.maximum(x, 0.11), lambda dy, x: (jnp.where((x >= 0.11) | (dy < 0), dy, 0),)),
        False,
    ),
    "rbf": (
        gs.ops.rbf,
        by_hand(lambda x: jnp.exp(-x * x), lambda dy, x: (-2 * x * jnp.exp(-x * x) * dy,)),
        False,
    ),
    "elu": (
        gs.ops.elu,
        by_hand(
            lambda x: jnp.where(x > 0, x, jnp.expm1(x)),
            lambda dy, x: (jnp.where(x > 0, dy, dy * jnp.exp(x)),),
        ),
        False,
    ),
    "prelu": (
        gs.ops.prelu,
        by_hand(
            lambda x, weight: jnp.where(x > 0, x, weight * x),
            lambda dy, x, weight: (jnp.where(x > 0, dy, weight * dy), jnp.where(x > 0, 0, x * dy).sum(0)),
        ),
        True,
    ),
    "tanh": (
        gs.op(lambda x: gs.tanh(x)),
        by_hand(jnp.tanh, lambda dy, x: (dy * (1 - jnp.tanh(x) ** 2),)),
        False,
    ),
    "spike_atan": (
        gs.ops.spike_atan,
        by_hand(lambda x: jnp.where(x > 0, 1.0, 0.0), lambda dy, x: (dy / (1 + (jnp.pi * x) ** 2),)),
        False,
    ),
    "swish, same rule": (swish.with_grad(swish_rule), SWISH_BY_HAND, True),
    # The derived gradient has sigmoid(-z) for 1 - sigmoid(z), which keeps the tail and costs another `exp`.
    "swish, derived": (swish, SWISH_BY_HAND, True),
}


def step(function, dy, inputs):
    @jax.jit
    def both(dy, *inputs):
        y, pullback = jax.vjp(function, *inputs)
        return y, *pullback(dy)

    return lambda: jax.block_until_ready(both(dy, *inputs))


def main():
    random, rows = np.random.default_rng(0), []
    for name, (op, peer, takes_vector) in CASES.items():
        for size, shape in SHAPES.items():
            x, dy = jnp.asarray(random.standard_normal((2, *shape), np.float32))
            inputs = [x, jnp.linspace(0.5, 1.5, shape[-1])][: 1 + takes_vector]
            contenders = {"custom_vjp": step(peer, dy, inputs), "gradsmith": step(op, dy, inputs)}
            timing.assert_agree({who: run() for who, run in contenders.items()}, atol=1e-3)
            theirs, ours = timing.measure(contenders, rounds=31).values()
            rows.append((name, size, ours, theirs, f"{ours.median / theirs.median:.2f}"))
    columns = ("op", "elements", "gradsmith", "custom_vjp", "gradsmith / custom_vjp")
    timing.show(f"Forward and backward under jit, float32, JAX {jax.__version__}", columns, rows)


if __name__ == "__main__":
    main()
