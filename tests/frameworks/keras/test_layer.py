"""The layer, and ops on Keras's own types, among the rest of Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradsmith as gs
from tests.conformance.backend import assert_equal, f32


def test_several_inputs_come_by_position_by_name_or_in_a_list():
    layer, x, weight = gs.keras.Layer(gs.ops.prelu), f32([-2, 2]), f32([0.5])
    for y in (layer(x, weight), layer([x, weight]), layer(x, weight=weight)):
        assert_equal(y.numpy(), [-1, 2])


def test_a_symbolic_call_has_the_broadcast_shape_and_the_first_dtype():
    y = gs.ops.prelu(keras.Input((4, 1), dtype="float16"), keras.Input((1, 3)))
    assert (y.shape, y.dtype) == ((None, 4, 3), "float16")


def test_a_symbolic_call_keeps_the_mode_that_it_is_given():
    x = keras.Input((64,))
    assert len(np.unique(keras.Model(x, gs.ops.rrelu(x, training=True))(-np.ones((1, 64))))) > 32


def test_a_vector_may_lie_on_an_axis_of_unknown_size():
    layer = gs.keras.Layer(gs.ops.prelu, weight=gs.Param([1, 2], axis=1))
    assert layer(keras.Input((None, 5))).shape == (None, 2, 5)


def test_mixed_precision_narrows_the_data_and_not_the_weight():
    op = gs.op(lambda x, weight: weight - x)
    y = gs.keras.Layer(op, weight=gs.Param(1 + 2**-12), dtype="mixed_bfloat16")(f32([1]))
    assert (y.dtype, float(y[0])) == ("bfloat16", 2**-12)


def test_a_mask_passes_through():
    layers = keras.layers.Masking(), gs.keras.Layer(gs.ops.sign_ste), keras.layers.GlobalAveragePooling1D()
    assert_equal(keras.Sequential(list(layers))(f32([[[-1], [0]]])).numpy(), [[-1]])


def test_a_wrapper_can_ask_for_the_shape():
    wrapped = keras.layers.TimeDistributed(gs.keras.Layer(gs.ops.rbf))
    assert wrapped(keras.Input((2, 3))).shape == (None, 2, 3)


def test_an_op_takes_a_variable_in_any_place():
    variable, tensor = keras.Variable([-2.0]), keras.ops.convert_to_tensor([-0.5])
    assert_equal(gs.ops.prelu(variable, tensor).numpy(), [1])
    assert_equal(gs.ops.prelu(tensor, variable).numpy(), [1])
    assert_equal(gs.ops.prelu.vjp(1.0, variable, 0.25)[0].numpy(), [0.25])
    assert "because" in gs.ops.rbf.explain(variable)


def test_what_a_symbolic_tensor_cannot_do_is_named():
    with pytest.raises(gs.GradsmithError, match=r"(?s)`weight` of `prelu` is a variable.*gs.Param"):
        gs.ops.prelu(keras.Input((1,)), keras.Variable([1.0]))
    with pytest.raises(gs.GradsmithError, match="needs values here, and got a `KerasTensor`"):
        gs.ops.rbf.vjp(1.0, keras.Input((1,)))


@pytest.mark.parametrize("function", [lambda x, *, name=1: x, lambda x, *, weights=1: x])
def test_a_name_that_keras_uses_is_refused(function):
    with pytest.raises(gs.GradsmithError, match="would hide the layer's own"):
        gs.keras.Layer(gs.op(function))


def test_an_exported_model_serves(tmp_path):
    model = keras.Sequential(
        [keras.Input((2,)), gs.keras.Layer(gs.ops.prelu, weight=gs.Param([1, 2], axis=1))]
    )
    model.export(tmp_path / "served", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "served")
    assert_equal(loaded.serve(f32([[-1, -1]])).numpy(), [[-1, -2]])


def test_a_tensor_assigned_to_a_weight_fills_it():
    layer = gs.keras.Layer(gs.ops.prelu, weight=gs.Param([1, 2], axis=1))
    layer.weight = keras.ops.convert_to_tensor([3.0, 4.0])
    with pytest.raises(gs.GradsmithError, match=r"variable of shape \(2,\)"):
        layer.weight = np.ones(3)
    assert_equal(layer.get_weights()[0], [3, 4])
    assert_equal(layer(f32([[-1, -1]])).numpy(), [[-3, -4]])


def test_a_tied_weight_takes_the_place_of_the_first(tmp_path):
    first, second = (gs.keras.Layer(gs.ops.prelu, weight=gs.Param(value)) for value in (3, 5))
    second.weight = first.weight
    model = keras.Sequential([keras.Input((1,)), first, second])
    assert len(model.trainable_weights) == 1
    model.save_weights(tmp_path / "tied.weights.h5")
    untied = keras.models.clone_model(model)
    untied.load_weights(tmp_path / "tied.weights.h5")
    assert_equal(untied(f32([[-1]])).numpy(), [[-9]])


def test_the_op_of_a_traced_layer_cannot_change():
    layer = gs.keras.Layer(gs.ops.rbf)
    tf.function(layer, autograph=False)(f32([1]))
    with pytest.raises(gs.GradsmithError, match="`op` of `rbf` cannot change"):
        layer.op = gs.ops.silu
