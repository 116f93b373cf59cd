"""Scans, reductions and several results in TensorFlow's modes."""

import numpy as np
import pytest
import tensorflow as tf

import gradsmith as gs
from tests.frameworks.coupled import arrays, assert_all_close, each, gradients, reduced, scanned, tangents


def gradient_of(function):
    def gradient(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = sum(map(tf.reduce_sum, function(*inputs)))
        return tape.gradient(loss, inputs)

    return gradient


def tensors(*shape, seed=0):
    return [*map(tf.constant, arrays(*shape, seed=seed))]


@each
@pytest.mark.parametrize("staged", [lambda function: function, tf.function], ids=["eager", "function"])
def test_forward_mode(function, staged):
    def forward(inputs, directions):
        with tf.autodiff.ForwardAccumulator(inputs, directions) as accumulator:
            results = function(*inputs)
        return accumulator.jvp(results)

    found = staged(forward)(tensors(2, 3, 5), tensors(2, 3, 5, seed=1))
    assert_all_close(found, tangents(function, arrays(2, 3, 5), arrays(2, 3, 5, seed=1)))


def test_a_graph_keeps_a_rule_in_both_modes_at_once():
    @tf.function
    def both(x):
        with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, 3 * tf.ones(2)) as accumulator:
            tape.watch(x)
            y = gs.ops.sign_ste(x) * 2
        return accumulator.jvp(y), tape.gradient(y, x)

    assert_all_close(both(tf.constant([0.5, 2])), np.float32([[6, 0], [2, 0]]))


@each
def test_a_saved_model_serves_every_size(function, tmp_path):
    model = tf.Module()
    model.call = tf.function(function, input_signature=[tf.TensorSpec([None, None, 4]), tf.TensorSpec([4])])
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for shape in ((2, 3, 4), (1, 1, 4)):
        assert_all_close(gradient_of(loaded.call)(*tensors(*shape)), gradients(function, *arrays(*shape)))


@each
def test_a_vectorised_jacobian(function):
    x, w = tensors(2, 3, 2)
    with tf.GradientTape() as tape:
        tape.watch(w)
        y = function(x, w)[0]
    columns = [tangents(function, (x, w), (0, direction))[0] for direction in np.eye(2)]
    assert_all_close([tape.jacobian(y, w)], [np.stack(columns, -1)])


@pytest.mark.parametrize("function", [scanned, reduced])
def test_an_unknown_rank_is_refused(function):
    with pytest.raises(gs.GradsmithError, match="number of axes"):
        tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(None), tf.TensorSpec([4]))


@each
def test_a_gradient_passes_through_vectorized_map(function):
    (x, w), (other, _) = arrays(2, 3, 2), arrays(2, 3, 2, seed=1)
    dx, dw = map(np.stack, zip(*(gradients(function, one, w) for one in (x, other)), strict=True))
    found = gradient_of(lambda x, w: tf.vectorized_map(lambda one: function(one, w), x))(
        tf.constant(np.stack([x, other])), tf.constant(w)
    )
    assert_all_close(found, (dx, dw.sum(0)))


@pytest.mark.parametrize("shape", [[2], None], ids=["known rank", "unknown rank"])
def test_vectorized_map_keeps_a_rule(shape):
    prelu = tf.function(lambda x, w: gs.ops.sign_ste(x) * gs.ops.prelu(-1.0, w) + gs.ops.prelu(x, w))
    called = prelu.get_concrete_function(tf.TensorSpec(shape), tf.TensorSpec([]))
    mapped = gradient_of(lambda *both: [tf.vectorized_map(lambda pair: called(*pair), both)])
    found = mapped(tf.constant([[0.5, -2], [-0.5, 3]]), tf.constant([2.0, 4]))
    assert_all_close(found, (np.float32([[-1, 2], [0, 1]]), np.float32([-2, -0.5])))


def test_a_second_derivative_from_outside_a_function():
    cube, x = tf.function(gs.op(lambda x: gs.floor(x)).with_grad(lambda dy, x: dy * x * x)), tf.constant(3.0)
    assert gradient_of(gradient_of(lambda x: [cube(x)]))(x)[0] == 6


@pytest.mark.parametrize("xla", [False, True])
def test_a_reduced_axis_of_unknown_size_may_not_turn_out_to_be_broadcast(xla):
    op = gs.op(lambda x, w: x * gs.sum(w))
    dw = tf.function(
        lambda x, w: gradient_of(lambda *inputs: [op(*inputs)])(x, w)[1],
        input_signature=[tf.TensorSpec([None])] * 2,
        jit_compile=xla,
    )
    assert_all_close([dw(tf.ones(3), tf.ones(3))], [np.full(3, 3)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"[Dd]eclare.(its|the).size"):
        dw(tf.ones(3), tf.ones(1))
