"""Scans, reductions and several results in MindSpore's layers and transforms."""

import copy
import pickle

import mindspore as ms
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backends.mindspore import graph_mode
from tests.frameworks import coupled
from tests.frameworks.coupled import V, W, arrays, assert_all_close, each, gradients, leaky, normed, polar


@pytest.fixture(autouse=True)
def _away_from_the_checkout(monkeypatch, tmp_path):
    """MindSpore leaves a dump wherever a graph fails to compile."""
    monkeypatch.chdir(tmp_path)


class Total(ms.nn.Cell):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def construct(self, x):
        results = self.layer(x)
        return results[0].sum() + results[1].sum() if isinstance(results, tuple) else results.sum()


def step(layer, x):
    dx, others = ms.grad(Total(layer), 0, layer.trainable_params())(ms.Tensor(x))
    return dx, *others


def test_a_layer_of_a_scan_trains_and_is_stored(tmp_path):
    layer, x = gs.mindspore.Layer(leaky, **coupled.BOUND), arrays(4, 3, 4)[0]
    ms.save_checkpoint(layer, str(tmp_path / "layer.ckpt"))
    loaded = gs.mindspore.Layer(
        leaky, w=gs.Param(W * 0, axis=-1), v=gs.Param(V * 0, axis=0), return_state=True
    )
    ms.load_checkpoint(str(tmp_path / "layer.ckpt"), loaded)
    for one in (layer, loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_all_close(one(ms.Tensor(x)), coupled.bound(x, W, V))
        assert_all_close(step(one, x), gradients(coupled.bound, x, W, V))
    assert_all_close(layer(ms.Tensor(x), v=ms.Tensor(-V[:, None])), coupled.bound(x, W, -V))


@pytest.mark.parametrize(("op", "function"), [(normed, coupled.reduced), (polar, coupled.paired)])
def test_other_layers_run_in_both_modes(op, function):
    layer, x = gs.mindspore.Layer(op, w=gs.Param(W, axis=-1)), arrays(2, 3, 4)[0]
    expected = gradients(function, x, W)
    assert_all_close(step(layer, x), expected)
    with graph_mode():
        assert_all_close(step(layer, x), expected)


def test_a_graph_refuses_a_scan():
    with graph_mode(), pytest.raises(Exception, match="`leaky` cannot be part of a compiled MindSpore graph"):
        gs.mindspore.Layer(leaky, w=0.5)(ms.Tensor(arrays()[0]))


@pytest.mark.parametrize("function", [coupled.reduced, coupled.paired])
def test_forward_mode(function):
    def first(x, w):
        return function(x, w)[0]

    inputs, directions = arrays(2, 3, 4), arrays(2, 3, 4, seed=1)
    _, found = ms.jvp(first, tuple(map(ms.Tensor, inputs)), tuple(map(ms.Tensor, directions)))
    assert_all_close([found], coupled.tangents(function, inputs, directions)[:1])


@pytest.mark.parametrize("function", [coupled.reduced, coupled.paired])
def test_vmap_sees_one_example(function):
    def first(x, w):
        return function(x, w)[0]

    x, w = arrays(3, 2, 3, 4)
    found = ms.vmap(first, (0, None))(ms.Tensor(x), ms.Tensor(w))
    assert_all_close([found], [np.stack([first(one, w) for one in x])])


@each
def test_recompute(function):
    def loss(x, w):
        return sum(result.sum() for result in ms.recompute(Calling(function), x, w))

    inputs = arrays(2, 3, 4)
    assert_all_close(ms.grad(loss, (0, 1))(*map(ms.Tensor, inputs)), gradients(function, *inputs))


class Calling(ms.nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x, w):
        return self.function(x, w)
