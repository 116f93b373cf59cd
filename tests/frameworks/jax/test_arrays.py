"""What a call takes in JAX: options, keys, numbers and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import gradsmith as gs
from tests.conformance.backend import f32


def test_a_float_option_may_be_traced_and_compiles_once():
    traces = []

    @jax.jit
    def slope(x, clip):
        traces.append(clip)
        return jax.grad(lambda x: gs.ops.sign_ste(x, clip=clip).sum())(x)

    assert [slope(f32([0.25, 0.75]), clip).tolist() for clip in (1.0, 0.5)] == [[1, 1], [1, 0]]
    assert len(traces) == 1


def test_a_float_option_may_be_annealed_in_a_scan_or_mapped():
    def annealed(x):
        return jax.lax.scan(lambda clip, _: (clip / 2, gs.ops.sign_ste(x, clip=clip)), 1.0, length=3)[1].sum()

    assert jax.jit(jax.grad(annealed))(0.3) == 2
    mapped = jax.vmap(lambda clip: jax.grad(gs.ops.sign_ste)(2.0, clip=clip))
    assert jax.jit(mapped)(f32([1, 2, 3])).tolist() == [0, 1, 1]


def test_an_option_gets_no_gradient_and_says_so():
    with pytest.raises(
        gs.GradsmithError, match=r"(?s)`slope` of `leaky_relu` requires grad.*positional input"
    ):
        jax.grad(lambda slope: gs.ops.leaky_relu(-jnp.ones(()), slope=slope))(0.5)


def test_noise_follows_the_key_of_either_kind():
    def draw(key):
        return gs.ops.rrelu(-jnp.ones(64), training=True, key=key)

    assert (draw(jax.random.key(0)) == draw(jax.random.PRNGKey(0))).all()
    assert (draw(jax.random.key(0)) != draw(jax.random.key(1))).all()
    (dx,) = gs.ops.rrelu.vjp(1.0, -jnp.ones(64), training=True, key=jax.random.key(0))
    assert (dx == -draw(jax.random.key(0))).all()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ({}, r"(?s)`rrelu` draws noise.*needs `key=`.*jax.random.key"),
        ({"key": 0}, "not one random key"),
        ({"key": np.zeros((3, 2), np.uint32)}, "not one random key"),
    ],
)
def test_a_missing_or_wrong_key_is_named(key, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.ops.rrelu(jnp.ones(2), training=True, **key)


def test_explain_needs_no_key():
    assert "noise: 8 bytes" in gs.ops.rrelu.explain(jnp.ones(2), training=True)


def test_an_op_keeps_its_own_parameter_named_key():
    assert gs.op(lambda query, key: query * key)(jnp.ones(1), key=3).tolist() == [3]
    with pytest.raises(gs.GradsmithError, match="Rename its own parameter `key`"):
        gs.op(lambda key: key * gs.uniform())(key=jnp.ones(1))


def test_a_traced_python_float_is_still_a_number():
    scale = gs.op(lambda factor, x: factor * x)
    assert jax.eval_shape(scale, 2.0, jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    with jax.enable_x64():
        assert jax.eval_shape(scale, 2.0, 3.0).dtype == jnp.float64


def test_strict_promotion_does_not_get_in_the_way():
    x, weight = -jnp.ones((1, 2), jnp.bfloat16), jnp.asarray([2, 3])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.grad(lambda x: gs.ops.prelu(x, weight).sum())(x).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jnp.ones(2, jnp.complex64), "dtype complex64"),
        (lambda: jax.random.key(0), "dtype key"),
        (lambda: sparse.empty((2,)), r"(?s)sparse array.*todense"),
        (lambda: np.ones(2), "comes from numpy"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.ops.prelu(jnp.ones(2), make())
