"""Layers of scans, as release 0.2 stored them. Each holds `gs.ops.lif` with a decay for each neuron."""

import pickle

import keras
import mindspore as ms
import numpy as np
import torch

import gradsmith as gs
import gradsmith.keras
from tests.processes import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
# One sample, with time on axis 1. The decays are 0.5 and 1, and the reset subtracts.
X = np.full((1, 4, 2), 0.625, np.float32)
SPIKES = [[[0, 0], [0, 1], [1, 0], [0, 1]]]


def layer_of(kind):
    return kind(gs.ops.lif, decay=gs.Param([0.5, 1], axis=-1), axis=1, reset="subtract")


def test_a_pickled_torch_layer():
    layer = torch.load(FIXTURES / "torch" / "scan-0.2.pt", weights_only=False)
    assert repr(layer) == repr(layer_of(gs.torch.Layer))
    assert layer(torch.tensor(X)).tolist() == SPIKES


def test_a_pickled_mindspore_layer():
    layer = pickle.loads((FIXTURES / "mindspore" / "scan-0.2.pkl").read_bytes())
    assert layer(ms.Tensor(X)).asnumpy().tolist() == SPIKES


def test_a_keras_file():
    model = keras.saving.load_model(FIXTURES / "keras" / "scan-0.2.keras")
    assert model.layers[0].get_config()["arguments"] == layer_of(gs.keras.Layer).get_config()["arguments"]
    assert model(X).numpy().tolist() == SPIKES
