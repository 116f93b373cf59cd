"""TensorFlow has every primitive, and neither Grappler nor XLA changes what they mean."""

import numpy as np
import pytest
import tensorflow as tf

import gradsmith as gs
from gradsmith.compiler.primitives import BASIC
from gradsmith.frameworks.tensorflow.dialect import DIALECT
from tests.conformance.backend import assert_close, assert_equal, assert_same, f32

A, B = np.random.default_rng(0).standard_normal((2, 512), np.float32)


@pytest.fixture(params=[False, True], ids=["grappler", "xla"])
def staged(request):
    """With known shapes, which allow the most rewriting."""

    def run(function, *arrays):
        return tf.function(function, jit_compile=request.param, autograph=False)(
            *map(tf.constant, arrays)
        ).numpy()

    return run


def test_the_dialect_has_every_basic_primitive():
    assert set(DIALECT.templates) >= BASIC


@pytest.mark.parametrize("three", [lambda: 3.0, lambda: tf.constant(3.0)], ids=["number", "constant"])
def test_a_division_stays_a_division(staged, three):
    divide = gs.op(lambda a, b: a / b)
    assert_same(staged(lambda a: divide(a, three()), A), A / f32(3))


def test_constants_are_not_regrouped(staged):
    nearest = gs.op(lambda x: (x + 1.5 * 2**23) - 1.5 * 2**23)
    assert_equal(staged(lambda x: nearest(x), A), np.rint(A))


def test_a_negated_comparison_holds_at_nan(staged):
    op = gs.op(lambda x: ~(x < 1) & (x != 5))
    assert_equal(staged(lambda x: op(x), f32([np.nan, 0, 2])), [1, 0, 1])


def test_a_condition_sees_a_rounded_product_in_forward_and_in_backward(staged):
    op = gs.op(lambda a, b, c: gs.where(a * b + c == 0, a, 0))
    both = staged(lambda *inputs: tf.stack([op(*inputs), op.vjp(1.0, *inputs)[0]]), A, B, -(A * B))
    assert_equal(both, [A, np.ones(512)])


def test_a_half_is_rounded_before_a_condition_reads_it(staged):
    above_one = gs.op(lambda x: x > 1)
    assert not staged(lambda x: above_one(tf.cast(x, tf.bfloat16)), f32([1.001])).astype(float).any()


def test_tanh_under_xla_keeps_its_gradient_next_to_one():
    x, op = np.linspace(3, 9, 512, dtype=np.float32), gs.op(lambda x: gs.tanh(x))
    (dx,) = tf.function(lambda x: op.vjp(1.0, x), jit_compile=True, autograph=False)(tf.constant(x))
    assert_close(dx.numpy(), np.cosh(x.astype(float)) ** -2, rtol=0, atol=1.5e-7)


def test_the_exponent_of_a_denormal_is_read_from_its_bits(staged):
    x, op = f32([2.0**-149, -(2.0**-148), 3 * 2.0**-149, 0.99 * 2.0**-126]), gs.op(lambda x: gs.exponent(x))
    assert_equal(staged(lambda x: op(x), x), [-149, -148, -148, -127])
