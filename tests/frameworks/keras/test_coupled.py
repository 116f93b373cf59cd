"""Layers of scans, reductions and several results."""

import keras
import numpy as np

import gradsmith as gs
from tests.frameworks import coupled
from tests.frameworks.coupled import V, W, arrays, assert_all_close, leaky, polar


def test_a_first_state_lines_up_with_the_data():
    layer, x = gs.keras.Layer(leaky, **coupled.BOUND), arrays()[0]
    assert_all_close(layer(x), coupled.bound(x, W, V))
    assert_all_close(layer(x, v=-V[:, None]), coupled.bound(x, W, -V))


def test_sequences_get_the_mask_and_last_states_do_not():
    x = keras.Input((3, 4))
    masked, pool = keras.layers.Masking()(x), keras.layers.GlobalAveragePooling1D()
    y, last = gs.keras.Layer(leaky, w=0.5, return_state=True)(masked)
    results = y, *gs.keras.Layer(polar, w=0.5)(masked)
    assert getattr(last, "_keras_mask", None) is None
    data = arrays(2, 3, 4)[0] * np.float32([[1], [1], [0]])
    expected = [one[:, :2].mean(1) for one in (leaky(data, 0.5), *polar(data, 0.5))]
    assert_all_close(keras.Model(x, [*map(pool, results)])(data), expected)


def test_mixed_precision_keeps_states_and_wide_results_in_float32():
    x = keras.Input((3, 4))
    results = gs.keras.Layer(leaky, w=0.5, return_state=True, dtype="mixed_float16")(x)
    wide = gs.keras.Layer(gs.op(lambda x: x * x, widen=True), dtype="mixed_float16")(x)
    assert [one.dtype for one in (*results, wide)] == ["float16", "float32", "float32"]


def test_a_state_that_is_carried_on_is_not_narrowed():
    layer, x = gs.keras.Layer(leaky, w=0.5, return_state=True, dtype="mixed_float16"), arrays()[0]
    _, state = layer(x[:, :3])
    np.testing.assert_array_equal(layer(x[:, 3:], state)[1], layer(x)[1])


def test_the_mask_of_a_first_state_is_left_out():
    x, state = arrays(2, 3, 4)[0] * np.float32([[1], [1], [0]]), np.ones((2, 4), np.float32)
    y = gs.keras.Layer(leaky, w=0.5)(*(keras.layers.Masking()(one) for one in (x, state)))
    assert_all_close([keras.layers.GlobalAveragePooling1D()(y)], [leaky(x, 0.5, state)[:, :2].mean(1)])
