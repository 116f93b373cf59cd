"""Layers of scans, reductions and several results."""

import mxnet as mx
import pytest

import gradsmith as gs
from tests.frameworks import coupled
from tests.frameworks.coupled import V, W, arrays, assert_all_close, gradients, leaky, normed, polar


def step(block, x, *parameters):
    x = mx.nd.array(x)
    x.attach_grad()
    with mx.autograd.record():
        results = block(x)
        results = list(results) if isinstance(results, tuple | list) else [results]
    mx.autograd.backward(results)
    return *results, x.grad, *(parameter.grad() for parameter in parameters)


def test_a_layer_of_a_scan_trains_and_is_stored(tmp_path):
    layer, x = gs.mxnet.Layer(leaky, **coupled.BOUND), arrays(4, 3, 4)[0]
    layer.initialize()
    layer.save_parameters(str(tmp_path / "layer"))
    loaded = gs.mxnet.Layer(leaky, w=gs.Param(W * 0, axis=-1), v=gs.Param(V * 0, axis=0), return_state=True)
    loaded.load_parameters(str(tmp_path / "layer"))
    expected = *coupled.bound(x, W, V), *gradients(coupled.bound, x, W, V)
    for one in (layer, loaded):
        assert_all_close(step(one, x, one.w, one.v), expected)


def test_a_given_state_does_not_move_a_weights_axis():
    layer, x = gs.mxnet.Layer(leaky, w=gs.Param(W, axis=0), axis=-1), arrays(4, 3, 5)[0]
    layer.initialize()
    state = x[..., 0]
    assert_all_close(
        [layer(mx.nd.array(x), mx.nd.array(state))], [leaky(x, W[:, None, None], state, axis=-1)]
    )


@pytest.mark.filterwarnings("ignore:Cannot decide type")
@pytest.mark.parametrize(("op", "function"), [(normed, coupled.reduced), (polar, coupled.paired)])
def test_other_layers_are_hybridized_and_exported(op, function, tmp_path):
    layer, x = gs.mxnet.Layer(op, w=gs.Param(W, axis=-1)), arrays(2, 3, 4)[0]
    layer.initialize()
    expected = *function(x, W), *gradients(function, x, W)
    assert_all_close(step(layer, x, layer.w), expected)
    layer.hybridize()
    assert_all_close(step(layer, x, layer.w), expected)
    layer.export(str(tmp_path / "net"))
    loaded = mx.gluon.SymbolBlock.imports(
        str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params")
    )
    assert_all_close(step(loaded, x, *loaded.collect_params().values()), expected)


def test_a_hybridized_scan_is_refused():
    layer = gs.mxnet.Layer(leaky, w=0.5)
    layer.hybridize()
    with pytest.raises(gs.GradsmithError, match=r"`leaky` needs its inputs' shapes.*\n.*not hybridized"):
        layer(mx.nd.array(arrays()[0]))


def test_the_step_runs_in_foreach():
    class Loop(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            first = F.zeros_like(F.sum(x, 0)) + 0.5
            return F.contrib.foreach(lambda row, v: leaky.step(row, 0.25, v), x, first)

    def function(x):
        return leaky(x, 0.25, axis=0, return_state=True)

    block, x = Loop(), arrays(3, 2, 4)[0]
    block.hybridize()
    assert_all_close(step(block, x), (*function(x), *gradients(function, x)))


@pytest.mark.parametrize("kernels", [True, False])
def test_a_hybridized_layer_may_reduce_only_in_training(kernels):
    @gs.op
    def centred(x, *, training=False):
        return x - gs.stop_gradient(gs.mean(x, 0)) if training else x

    layer, x = gs.mxnet.Layer(centred), arrays(3, 2)[0]
    layer.hybridize()
    with gs.config(kernels=kernels):
        assert_all_close([*step(layer, x), layer(mx.nd.array(x))], [x - x.mean(0), x * 0 + 1, x])
