"""`gs.mxnet.Layer` as a Gluon block."""

import copy
import pickle

import mxnet as mx
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backends.mxnet import only
from tests.frameworks.mxnet.running import MODES, each_mode, each_path, outcome


def parent_of(layer, mode="hybridized"):
    net = mx.gluon.nn.HybridSequential()
    net.add(layer)
    net.initialize(mx.init.Xavier())
    net.hybridize(**MODES[mode])
    return net


def at_minus_one(net):
    return net(mx.nd.array([[-1, -1]])).asnumpy()[0].tolist()


@each_path
@each_mode
def test_a_trainer_learns_a_parameter_and_leaves_a_buffer(mode, path):
    affine = gs.op(lambda x, weight, bias: gs.ops.prelu(x, weight) + bias)
    layer = gs.mxnet.Layer(affine, weight=gs.Param(0, shape=2, axis=1), bias=gs.Buffer(1))
    net = parent_of(layer, mode)
    net.collect_params().setattr("grad_req", "write")
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
    with only(path), mx.autograd.record():
        loss = (net(mx.nd.array([[-1, -1]])) - mx.nd.array([[0.75, 0.25]])) ** 2
    loss.backward()
    trainer.step(1)
    assert layer.weight.data().asnumpy().tolist() == [0.25, 0.75]
    assert layer.bias.data().asscalar() == 1


@each_mode
def test_a_changed_option_reaches_every_graph_that_holds_the_layer(mode):
    layer = gs.mxnet.Layer(gs.ops.leaky_relu, slope=0.5)
    inner = parent_of(layer, mode)
    blocks = [parent_of(inner, mode), parent_of(layer, mode), inner, layer]
    assert [at_minus_one(block) for block in blocks] == [[-0.5, -0.5]] * 4
    layer.hybridize()
    layer.slope = 2
    assert [at_minus_one(block) for block in blocks] == [[-2, -2]] * 4


def test_an_option_in_a_buffer_changes_without_a_new_graph():
    layer = gs.mxnet.Layer(gs.ops.leaky_relu, slope=gs.Buffer(0.5))
    net = parent_of(layer)
    at_minus_one(net)
    graph = net._cached_op
    layer.slope = 2
    assert at_minus_one(net) == [-2, -2]
    assert net._cached_op is graph


def test_an_option_cannot_change_under_a_symbol_made_by_hand():
    layer = gs.mxnet.Layer(gs.ops.leaky_relu, slope=0.5)
    layer(mx.sym.var("x"))
    layer.slope = 0.5
    with pytest.raises(gs.GradsmithError, match="`slope` of `leaky_relu` cannot change"):
        layer.slope = 2
    assert layer.slope == 0.5


def test_an_option_cannot_change_under_a_graph_from_block_load(tmp_path):
    saved, loaded = (parent_of(gs.mxnet.Layer(gs.ops.leaky_relu, slope=0.5)) for _ in range(2))
    at_minus_one(saved)
    saved.save(str(tmp_path / "net"))
    loaded.load(str(tmp_path / "net"))
    assert at_minus_one(loaded) == [-0.5, -0.5]
    with pytest.raises(gs.GradsmithError, match="loaded graph"):
        loaded[0].slope = 2


@each_mode
def test_loading_parameters_needs_no_initialize(mode, tmp_path):
    op = gs.op(lambda x, weight, shift: x * weight + shift)

    def layer(weight):
        return gs.mxnet.Layer(op, weight=gs.Param(weight, axis=1), shift=gs.Buffer(10, persistent=False))

    parent_of(layer([2, 3])).save_parameters(str(tmp_path / "net.params"))
    net = mx.gluon.nn.HybridSequential()
    net.add(layer([0, 0]))
    net.hybridize(**MODES[mode])
    net.load_parameters(str(tmp_path / "net.params"))
    assert at_minus_one(net) == [8, 7]


@pytest.mark.parametrize("arguments", [{}, {"weight": gs.Param(9)}], ids=["free", "bound"])
def test_a_parameter_assigned_later_is_used_and_collected(arguments):
    layer = gs.mxnet.Layer(gs.ops.prelu, **arguments)
    layer.weight = mx.gluon.Parameter("shared", shape=(1,), init=mx.init.Constant(0.5))
    assert list(layer.collect_params()) == ["shared"]
    assert at_minus_one(parent_of(layer)) == [-0.5, -0.5]


def test_gluon_s_prefix_and_sharing():
    first = gs.mxnet.Layer(gs.ops.prelu, prefix="first_", weight=gs.Param(0.5))
    second = gs.mxnet.Layer(gs.ops.prelu, params=first.params, weight=gs.Param(0.5))
    assert first.weight.name == "first_weight"
    assert second.weight is first.weight


@each_path
def test_cast_reaches_the_parameters_and_the_graph(path):
    net = parent_of(gs.mxnet.Layer(gs.ops.prelu, weight=gs.Param([0.5, 0.25], axis=1)))
    with only(path):
        at_minus_one(net)
        net.cast("float16")
        y = net(mx.nd.array([[-1, -1]], dtype="float16")).asnumpy()
    assert (y.dtype, net[0].weight.data().dtype, y.tolist()) == (np.float16, np.float16, [[-0.5, -0.25]])


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_independent(copier):
    layer = gs.mxnet.Layer(gs.ops.lower_bound, bound=0.5)
    other = copier(layer)
    other.bound = 2
    assert (at_minus_one(layer), at_minus_one(other)) == ([0.5, 0.5], [2, 2])
    assert outcome(other, [1, 1], dy=[1, -1])[1].tolist() == [0, -1]


def test_repr():
    layer = gs.mxnet.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=3, axis=1))
    assert repr(layer) == "Layer(prelu, weight=Param(shape=(3,), axis=1))"
    assert repr(gs.mxnet.Layer(gs.ops.sign_ste)) == "Layer(sign_ste, clip=1.0)"


def test_state_in_bfloat16_is_refused():
    with pytest.raises(gs.GradsmithError, match="`weight` has the dtype bfloat16"):
        gs.mxnet.Layer(gs.ops.prelu, weight=gs.Param(1, dtype="bfloat16"))


def test_an_option_refuses_a_learnable_parameter():
    layer = gs.mxnet.Layer(gs.ops.leaky_relu)
    with pytest.raises(gs.GradsmithError, match="options get no gradient"):
        layer.slope = mx.gluon.Parameter("slope", shape=(1,))
    assert layer.slope == 0.01


def test_a_buffer_takes_a_number_before_initialize():
    layer = gs.mxnet.Layer(gs.ops.leaky_relu, slope=gs.Buffer(0.25))
    layer.slope = 0.5
    assert at_minus_one(parent_of(layer)) == [-0.5, -0.5]
