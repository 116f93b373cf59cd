"""JAX has every primitive, and XLA does not change what they mean."""

import jax
import jax.numpy as jnp
import numpy as np

import gradsmith as gs
from gradsmith.compiler.primitives import BASIC
from gradsmith.frameworks.jax.dialect import DIALECT
from tests.conformance.backend import assert_close, assert_equal, assert_same, f32

A, B = np.random.default_rng(0).standard_normal((2, 512), np.float32)


def test_the_dialect_has_every_basic_primitive():
    assert set(DIALECT.templates) >= BASIC


def test_a_division_stays_a_division():
    divide = gs.op(lambda a, b: a / b)
    by_number, by_scalar = jax.jit(lambda a, b: (divide(a, 3.0), divide(a, b)))(A, f32(3))
    assert_same(np.asarray(by_number), A / f32(3))
    assert_same(np.asarray(by_scalar), A / f32(3))


def test_constants_are_not_regrouped():
    nearest = gs.op(lambda x, *, magic=1.0: (x + magic) - magic)
    assert_equal(np.asarray(jax.jit(lambda x: nearest(x, magic=1.5 * 2**23))(A)), np.rint(A))


def test_a_condition_sees_a_rounded_product_in_forward_and_in_backward():
    op = gs.op(lambda a, b, c: gs.where(a * b + c == 0, a, 0))
    y, da = jax.jit(lambda a, b, c: jax.jvp(lambda a: op(a, b, c), [a], [jnp.ones_like(a)]))(A, B, -(A * B))
    assert_equal(np.asarray(y), A)
    assert_equal(np.asarray(da), np.ones(512))
    assert_equal(np.asarray(jax.jit(op.vjp)(1.0, A, B, -(A * B))[0]), np.ones(512))


def test_a_half_is_rounded_before_a_condition_reads_it():
    above_one = gs.op(lambda x: x > 1)
    assert not jax.jit(lambda x: above_one(x.astype(jnp.bfloat16)))(f32([1.001])).any()


def test_tanh_keeps_its_gradient_next_to_one():
    x = np.linspace(3, 9, 512, dtype=np.float32)
    (dx,) = gs.op(lambda x: gs.tanh(x)).vjp(1.0, jnp.asarray(x))
    assert_close(np.asarray(dx), np.cosh(x.astype(float)) ** -2, rtol=0, atol=1.5e-7)


def test_the_exponent_of_a_denormal_is_read_from_its_bits():
    x = f32([2.0**-149, -(2.0**-148), 3 * 2.0**-149, 0.99 * 2.0**-126])
    assert_equal(np.asarray(jax.jit(gs.op(lambda x: gs.exponent(x)))(x)), [-149, -148, -148, -127])
