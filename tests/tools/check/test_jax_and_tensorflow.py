import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import gradsmith as gs
from tests.tools.check import sound


def in_jax(value, rule):
    made = jax.custom_vjp(value)
    made.defvjp(lambda *inputs: (made(*inputs), inputs), lambda inputs, dy: rule(dy, *inputs))
    return made


def in_tensorflow(value, rule):
    @tf.custom_gradient
    def made(*inputs):
        return value(*inputs), lambda dy: rule(dy, *inputs)

    return made


def jax_step(x):
    return jnp.where(x >= 0, 1, -1).astype(x.dtype)


def tf_step(x):
    return tf.cast(tf.where(x >= 0, 1, -1), x.dtype)


def with_another_forward():
    made = jax.custom_vjp(lambda x: jnp.round(x))
    made.defvjp(lambda x: (jnp.floor(x), None), lambda _, dy: (dy,))
    return made


def with_a_shared_mask():
    made, kept = jax.custom_vjp(lambda x: jnp.maximum(x, 0)), {}
    made.defvjp(lambda x: (made(x), kept.update(mask=x > 0)), lambda _, dy: (dy * kept["mask"],))
    return made


def with_a_variable(rule):
    weight = tf.Variable(1.5, name="weight")

    @tf.custom_gradient
    def made(x):
        return x * weight, lambda dy, variables: (dy * weight, [tf.reduce_sum(rule(dy, x))])

    return made


X = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)
JAX_SIGN = in_jax(jax_step, lambda dy, x: (dy * (abs(x) <= 1),))
TF_SIGN = in_tensorflow(tf_step, lambda dy, x: dy * tf.cast(abs(x) <= 1, x.dtype))


def faults(report):
    return {finding.code for finding in report.findings if finding.severity != "note"}


@pytest.mark.parametrize(
    ("subject", "examples", "code"),
    [
        (in_jax(jnp.sin, lambda dy, x: (-dy * jnp.cos(x),)), (), "wrong-grad"),
        (in_jax(jax_step, lambda dy, x: (x,)), (), "ignores-grad"),
        (in_jax(jax_step, lambda dy, x: (dy, dy)), (), "grad-count"),
        (in_jax(jnp.multiply, lambda dy, x, y: (dy * y, dy * x)), (X, X + 3), "unreduced-grad"),
        (lambda x: jnp.where(x > 1, jnp.log(x), x - 1), (), "nonfinite-grad"),
        (in_jax(jnp.sin, lambda dy, x: (dy * jnp.cos(jax.lax.stop_gradient(x)),)), (), "wrong-second-order"),
        (with_another_forward(), (), "value-mismatch"),
        (lambda x, inner=with_another_forward(): inner(x) * 2, (jnp.asarray(X),), "value-mismatch"),  # noqa: B008
        (with_a_shared_mask(), (), "shared-state"),
        (in_jax(jax_step, lambda dy, x: (-dy,)), (), "opposes-value"),
        (with_a_variable(lambda dy, x: x), (tf.constant(X + 1),), "ignores-grad"),
        (with_a_variable(lambda dy, x: 2 * dy * x), (tf.constant(X),), "wrong-grad"),
        (in_tensorflow(tf.sin, lambda dy, x: -dy * tf.cos(x)), (), "wrong-grad"),
        (in_tensorflow(tf_step, lambda dy, x: x), (tf.constant(X),), "ignores-grad"),
        (in_tensorflow(tf_step, lambda dy, x: (dy, dy)), (X,), "grad-count"),
        (in_tensorflow(tf.multiply, lambda dy, x, y: (dy * y, dy * x)), (X, X[0]), "unreduced-grad"),
        (lambda x: tf.where(x > 1, tf.math.log(x), x - 1), (), "nonfinite-grad"),
        (in_tensorflow(tf.sin, lambda dy, x: dy * tf.cos(tf.stop_gradient(x))), (), "wrong-second-order"),
    ],
)
def test_a_fault_is_found(subject, examples, code):
    assert faults(gs.check(subject, *examples, ignore=["unsupported"])) == {code}


@pytest.mark.parametrize(
    ("subject", "against"),
    [
        (JAX_SIGN, sound.Sign),
        (sound.Sign, TF_SIGN),
        (TF_SIGN, JAX_SIGN),
        (jax.nn.softmax, sound.Softmax),
        (tf.nn.softmax, sound.Softmax),
        (tf.nn.silu, gs.ops.silu),
    ],
)
def test_the_same_op_in_two_frameworks_is_clean(subject, against):
    assert not faults(gs.check(subject, against=against))


def test_variables_are_judged_and_left_as_they_were():
    layer = tf.keras.layers.Dense(2)
    layer.build(X.shape)
    before = layer.get_weights()
    for subject in (with_a_variable(lambda dy, x: dy * x), lambda x: layer(x)):
        report = gs.check(subject, tf.constant(X), ignore=["dtype-changed"])
        assert not faults(report)
        assert report._data()["inputs"][1]["compared"] > 0
    np.testing.assert_equal(layer.get_weights(), before)


def test_the_frameworks_differ_on_the_edge_of_a_clip():
    (finding,) = gs.check(lambda x: jnp.clip(x, -1, 1), against=lambda x: tf.clip_by_value(x, -1, 1)).findings
    assert finding.code == "grad-mismatch"
    assert "only at edges. At x = 1 and dy = 1, it is 0.5, and should be 1." in finding.message


def test_a_branch_on_data_is_noted_in_jax():
    report = gs.check(lambda x: 2 * x if x.sum() < 1e30 else x, jnp.asarray(X))
    assert [finding.code for finding in report.findings] == ["unsupported"] * 2


def test_a_random_op_in_jax_takes_its_key():
    report = gs.check(gs.ops.stochastic_round, jnp.asarray(X), kwargs={"key": jax.random.key(0)})
    assert [finding.code for finding in report.findings] == ["surrogate"]


def test_tensorflow_draws_afterwards_what_it_would_have():
    tf.random.set_seed(3)
    expected = [tf.random.uniform([2]).numpy() for _ in range(2)][1]
    tf.random.set_seed(3)
    tf.random.uniform([2])
    report = gs.check(lambda x: tf.nn.dropout(x, 0.5))
    assert np.array_equal(tf.random.uniform([2]), expected)
    assert not faults(report)
    assert report._data()["inputs"][0]["compared"] > 1000


@pytest.mark.parametrize(
    ("made", "tanh", "sign", "as_result"),
    [(in_jax, jnp.tanh, JAX_SIGN, lambda dx: (dx,)), (in_tensorflow, tf.tanh, TF_SIGN, lambda dx: dx)],
)
def test_an_op_inside_a_function_is_judged_alone(made, tanh, sign, as_result):
    reverse = made(lambda x: x * 1, lambda dy, x: as_result(-dy))
    wrong = made(lambda x: tanh(x), lambda dy, x: as_result(dy))
    x, ignore = tanh(X), ["unsupported", "wrong-second-order"]
    assert not faults(gs.check(lambda x: tanh(reverse(x)), x, ignore=ignore))
    assert faults(gs.check(lambda x: sign(wrong(x)), x, ignore=ignore)) == {"wrong-grad"}
