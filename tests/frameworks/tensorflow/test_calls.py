"""Ops with TensorFlow's variables, tapes, functions and saved models."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import gradsmith as gs
from gradsmith.runtime import dispatch
from tests.conformance.backend import assert_close, assert_equal, f32

scaled_bound = gs.op(lambda w, v: gs.ops.lower_bound(w, 0.11) * v)
MODES = {"eager": lambda function: function, "function": tf.function, "xla": tf.function(jit_compile=True)}


def gradients(function, *inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    return [gradient.numpy() for gradient in tape.gradient(y, inputs)]


@pytest.mark.parametrize("mode", MODES)
def test_variables_are_inputs_under_a_tape_outside_the_graph(mode):
    w, v = tf.Variable([0.05]), tf.Variable([1.0, -3.0])

    def captured():
        return scaled_bound(w, v)

    dw, dv = gradients(lambda *_: MODES[mode](captured)(), w, v)
    assert_equal(dw, [-2])
    assert_close(dv, [0.11, 0.11])


def test_backward_sees_the_value_that_a_variable_had_in_forward():
    x = tf.Variable([0.5, 2.0])
    with tf.GradientTape() as tape:
        y = gs.ops.sign_ste(x)
    x.assign([2.0, 0.5])
    assert_equal(tape.gradient(y, x).numpy(), [1, 0])


@pytest.mark.parametrize("mode", MODES)
def test_a_rule_sees_indexed_slices_summed(mode):
    table = tf.Variable([[0.05], [0.05], [0.05]])

    def gradient():
        with tf.GradientTape() as tape:
            rows = tf.gather(gs.ops.lower_bound(table, 0.11), [0, 0, 2]) * [[1.0], [-3.0], [1.0]]
        return tape.gradient(rows, table)

    assert_equal(MODES[mode](gradient)().numpy(), [[-2], [0], [0]])


def test_vjp_takes_indexed_slices():
    dy = tf.IndexedSlices(tf.constant([1.0, 2.0]), tf.constant([1, 1]), tf.constant([2]))
    assert_equal(gs.ops.round_ste.vjp(dy, tf.zeros(2))[0].numpy(), [0, 3])


@pytest.mark.parametrize("shape", [[None, None], None], ids=["sizes", "rank"])
def test_one_graph_broadcasts_either_way(shape):
    function = tf.function(gs.ops.prelu, input_signature=[tf.TensorSpec(shape)] * 2)
    tall, wide = -tf.ones((3, 1)), -tf.ones((1, 2))
    for x, weight in ((tall, wide), (wide, tall)):
        dx, dweight = gradients(function, x, weight)
        assert_equal(dx, np.full(x.shape, -np.size(weight)))
        assert_equal(dweight, np.full(weight.shape, -np.size(x)))
    assert function.experimental_get_tracing_count() == 1


def test_known_sizes_stay_known():
    constant = gs.op(lambda x, y: 1)
    specs = tf.TensorSpec([None, 1, 1]), tf.TensorSpec([3])
    assert tf.function(constant).get_concrete_function(*specs).output_shapes.as_list() == [None, 1, 3]


def test_autograph_leaves_an_op_alone():
    @gs.op
    def branching(x):
        return x if x > 0 else 0

    @tf.function
    def model(x):
        return branching(x)

    with pytest.raises(gs.GradsmithError, match=r"Python's `if`.*test_calls.py"):
        model(tf.ones(2))


class Bounded(tf.Module):
    def __init__(self):
        self.w, self.clip = tf.Variable([0.05]), tf.Variable(1.0, trainable=False)

    def __call__(self, v):
        return scaled_bound(self.w, v) + gs.ops.sign_ste(v, clip=self.clip)


@pytest.mark.parametrize("xla", [False, True])
def test_a_saved_model_keeps_its_rules(tmp_path, xla):
    module = Bounded()
    module.serve = tf.function(module.__call__, input_signature=[tf.TensorSpec([None])], jit_compile=xla)
    tf.saved_model.save(module, tmp_path)
    loaded, v = tf.saved_model.load(tmp_path), tf.constant([1.0, -3.0])
    assert_close(loaded.serve(v).numpy(), [1.11, -1.33])
    dw, dv = gradients(lambda w, v: loaded.serve(v), loaded.w, v)
    assert_equal(dw, [-2])
    assert_close(dv, [1.11, 0.11])
    loaded.clip.assign(5)
    assert_close(gradients(loaded.serve, v)[0], [1.11, 1.11])


def test_jacobians_vectorise_and_forward_mode_follows_the_rule(caplog):
    step, x = gs.op(lambda x: gs.floor(x)).with_grad(lambda dy, x: dy * gs.sin(x) / 2), tf.constant([0.3, 2])
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, tf.ones(2)) as accumulator:
        tape.watch(x)
        y = step(x)
    assert_close(tape.jacobian(y, x).numpy(), np.diag(np.sin(x) / 2))
    assert_close(accumulator.jvp(y).numpy(), np.sin(x) / 2)
    assert "while_loop" not in caplog.text


def test_a_rule_that_is_not_linear_has_no_forward_mode():
    w, v = tf.constant([0.05]), tf.constant([1.0])
    with tf.autodiff.ForwardAccumulator(v, v) as accumulator:
        y = scaled_bound(w, v)
    assert_close(accumulator.jvp(y).numpy(), [0.11])
    with tf.autodiff.ForwardAccumulator(w, v), pytest.raises(gs.GradsmithError, match="no forward-mode"):
        scaled_bound(w, v)


def test_an_accumulator_outside_a_function_follows_a_linear_rule_and_warns_of_another():
    def tangent(op):
        with tf.autodiff.ForwardAccumulator(x, -x) as accumulator:
            return accumulator.jvp(tf.function(op)(x)).numpy()

    x = tf.constant([0.5, 2.0])
    assert_equal(tangent(lambda x: gs.ops.sign_ste(x)), [-0.5, 0])
    with pytest.warns(UserWarning, match="holds `lower_bound`, whose rule is not linear"):
        tangent(lambda x: gs.ops.lower_bound(x, 1.0))


def test_a_tape_keeps_nothing_alive_after_it():
    gc.disable()
    try:
        x = tf.constant([0.5, 2.0]) + 0
        reference = weakref.ref(x)
        assert_equal(gradients(gs.ops.sign_ste, x)[0], [1, 0])
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_an_option_gets_no_gradient_and_says_so():
    x, message = tf.ones(2), r"(?s)`slope` of `leaky_relu` requires grad.*positional input"
    with pytest.raises(gs.GradsmithError, match=message):
        gs.ops.leaky_relu(x, slope=tf.Variable(0.5))
    with pytest.raises(gs.GradsmithError, match=message):
        gradients(lambda slope: gs.ops.leaky_relu(x, slope=slope * 2), tf.constant(0.5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.ones(2, tf.complex64), "dtype complex64"),
        (lambda: tf.constant(["a", "b"]), "dtype string"),
        (lambda: tf.sparse.from_dense([1.0, 0.0]), r"(?s)SparseTensor.*to_dense"),
        (lambda: tf.ragged.constant([[1.0], []]), r"(?s)RaggedTensor.*to_tensor"),
        (lambda: f32([1, 2]), "comes from numpy"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.ops.prelu(tf.ones(2), make())


def test_the_first_call_may_be_inside_a_tf_function(monkeypatch):
    monkeypatch.setattr(dispatch, "_NAMES", {})
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")

    @tf.function
    def value(x):
        return gs.ops.sign_ste(x)

    assert value(tf.constant(-2.0)) == -1


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_noise_that_is_drawn_again_for_the_gradient_warns(mode):
    def step(function):
        return gradients(MODES[mode](tf.recompute_grad(function)), tf.constant([-1.0, 2.0]))

    step(lambda x: gs.ops.rrelu(x))
    with pytest.warns(UserWarning, match="`tf.recompute_grad` runs the random op `rrelu` again"):
        step(lambda x: gs.ops.rrelu(x, training=True))
