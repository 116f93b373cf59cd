"""What a Keras file holds, and what loading one may do."""

import json
import sys
import types

import keras
import numpy as np
import pytest

import gradsmith as gs
from tests.frameworks.keras import scenarios


def reloaded(layer):
    return keras.saving.deserialize_keras_object(
        json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    )


def loaded_with(**changes):
    saved = keras.saving.serialize_keras_object(gs.keras.Layer(gs.ops.rbf))
    saved["config"].update(changes)
    return keras.saving.deserialize_keras_object(saved)


def test_a_file_holds_public_names_only():
    text = scenarios.model_of_every_kind().to_json()
    for name in ("gradsmith.keras", "gradsmith>Layer", "gradsmith.ops:prelu", "gradsmith.ops:leaky_relu"):
        assert f'"{name}"' in text
    for internal in ("gradsmith.frameworks", "gradsmith.language", "gradsmith.ops."):
        assert internal not in text


def test_a_layer_comes_back_with_its_arguments():
    layer = gs.keras.Layer(
        gs.ops.ternary_ste, threshold=gs.Param([1, 2], axis=0, dtype="float64"), trainable=False
    )
    layer.clip = None
    copy = reloaded(layer)
    assert (copy.op, copy.clip, copy.name, copy.trainable) == (gs.ops.ternary_ste, None, layer.name, False)
    assert (copy.threshold.dtype, copy.threshold.numpy().tolist()) == ("float64", [1, 2])
    assert copy.get_config() == layer.get_config()


@keras.saving.register_keras_serializable("tests")
class Leaky(gs.keras.Layer):
    def __init__(self, **keywords):
        super().__init__(gs.ops.prelu, **keywords)

    def build(self, input_shape=None):
        self.weight = self.add_weight(shape=(), initializer="zeros")


def test_a_subclass_keeps_a_weight_that_it_made_later(tmp_path):
    model = keras.Sequential([keras.Input((1,)), Leaky()])
    model.layers[0].weight.assign(0.5)
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras")(-np.ones((1, 1))).numpy() == -0.5


def test_an_op_with_no_import_name_warns_and_is_never_taken_for_another():
    layer = keras.layers.Activation(gs.ops.rbf.with_grad(lambda dy, x: dy))
    with pytest.warns(UserWarning, match=r"(?s)`rbf` has no import name.*custom_objects.*top level"):
        assert reloaded(layer).activation is layer.activation


def test_loading_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "not_yet_imported.py").write_text("from gradsmith.ops import rbf")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(gs.GradsmithError, match=r"(?s)imports nothing.*custom_objects"):
        loaded_with(op="not_yet_imported:rbf")
    assert "not_yet_imported" not in sys.modules


@pytest.mark.parametrize("name", ["function", "lazy", "function.missing", ""])
def test_loading_calls_nothing_and_takes_only_an_op(monkeypatch, name):
    calls, module = [], types.ModuleType("imported")
    module.function = module.__getattr__ = calls.append
    monkeypatch.setitem(sys.modules, "imported", module)
    with pytest.raises(gs.GradsmithError, match="no gradsmith op"):
        loaded_with(op=f"imported:{name}")
    assert not calls


def test_damaged_arguments_are_named():
    with pytest.raises(gs.GradsmithError, match="cannot be read"):
        loaded_with(arguments={"x": {"kind": "Other"}})


def test_weights_of_another_layer_are_refused(tmp_path):
    def model(**bound):
        return keras.Sequential([keras.Input((1,)), gs.keras.Layer(scenarios.shifted, **bound)])

    model(shift=gs.Param(1)).save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match=r"has the weights \['gain'\], and the file has \['shift'\]"):
        model(shift=1, gain=gs.Buffer(1)).load_weights(tmp_path / "model.weights.h5")
