"""Emitted modules in MXNet."""

import mxnet as mx
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal
from tests.conformance.backends.mxnet import Calling, MXNet
from tests.tools.emit.emitted import FEW_RECORDS, Emitting, InEveryMode, InOneMode, emitted
from tests.tools.emit.results import WithSeveralResults

MODES = [Emitting(MXNet("portable", hybridized), "mxnet", 16, FEW_RECORDS) for hybridized in (False, True)]


@pytest.fixture(params=MODES, ids=["eager", "hybridized"])
def emitting(request):
    return request.param


@pytest.fixture
def main():
    return MODES[1]


class TestMeaning(InEveryMode, InOneMode, WithSeveralResults):
    pass


def step(block, x, train_mode=True):
    x.attach_grad()
    with mx.autograd.record(train_mode):
        y = block(x)
    y.backward(train_mode=train_mode)
    return y.asnumpy(), x.grad.asnumpy()


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("shape", [(24, 24), (6, 8, 8)])
def test_a_custom_op_is_right_between_convolutions(shape, hybridized):
    """A bare CustomOp is wrong here on nearly every run."""
    convolution = mx.gluon.nn.Conv2D if len(shape) == 2 else mx.gluon.nn.Conv3D
    layers = [convolution(32, 3, padding=1) for _ in range(3)]
    clip_grad = emitted(gs.ops.clip_grad, "mxnet").clip_grad

    def net(between):
        block = mx.gluon.nn.HybridSequential()
        block.add(layers[0], Calling(between), layers[1], Calling(between), layers[2])
        return block

    mx.random.seed(0)
    plain, custom = net(lambda x: x), net(lambda x: clip_grad(x, limit=1e9))
    plain.initialize(mx.init.Xavier())
    x = mx.nd.random.normal(shape=(2, 16, *shape))
    expected = step(plain, x)
    custom.hybridize(hybridized)
    for _ in range(3):
        for actual, wanted in zip(step(custom, x), expected, strict=True):
            assert_close(actual, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("hybridized", [False, True])
def test_the_layer_follows_the_mode_of_each_call(hybridized):
    layer = emitted(gs.ops.rrelu, "mxnet").Rrelu(lower=0.25, upper=0.75)
    layer.hybridize(hybridized)
    y, dx = step(layer, -mx.nd.ones(50))
    assert len(set(y)) > 40
    assert_equal(dx, -y)
    y, dx = step(layer, -mx.nd.ones(50), train_mode=False)
    assert (set(y), set(dx)) == ({-0.5}, {0.5})
    with pytest.raises(AttributeError, match="would keep the old `upper`"):
        layer.upper = 1.0


@pytest.mark.parametrize("op", [gs.ops.lower_bound, gs.ops.swiglu])
def test_a_second_derivative_raises(op):
    x = mx.nd.array([0.5, 2])
    x.attach_grad()
    with mx.autograd.record():
        y = getattr(emitted(op, "mxnet"), op.__name__)(x, 1.0)
        (dx,) = mx.autograd.grad(y, [x], create_graph=True)
    with pytest.raises(mx.MXNetError, match="non-differentiable"):
        dx.backward()


def test_a_block_exports_and_adds_to_gradients(tmp_path):
    layer = emitted(gs.ops.lower_bound, "mxnet").LowerBound()
    layer.hybridize()
    x, bound = mx.nd.array([1, 2, 3]), mx.nd.array([0, 1, 5])
    layer(x, bound)
    layer.export(str(tmp_path / "bound"))
    loaded = mx.gluon.SymbolBlock.imports(str(tmp_path / "bound-symbol.json"), ["data0", "data1"])
    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            y = loaded(x, bound)
        y.backward()
    assert_equal(x.grad.asnumpy(), np.array([2, 2, 0]))
