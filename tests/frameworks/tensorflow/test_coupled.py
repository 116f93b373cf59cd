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
