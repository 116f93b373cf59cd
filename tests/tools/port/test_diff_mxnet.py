"""A recording from torch serves a port in MXNet's environment, which has no torch."""

import mxnet as mx
import pytest
from mxnet.gluon import nn

import gradsmith as gs
from tests.tools.port.recorded import VERSION_1, assert_clean, faulty, found


class Port(nn.HybridBlock):
    def __init__(self, sign=None, norm=None, pool="mean"):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(3, 3, padding=1), norm or nn.BatchNorm()
        self.act = gs.mxnet.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=3, axis=1))
        self.sign, self.head, self.pool = sign or gs.mxnet.Layer(gs.ops.sign_ste), nn.Dense(2), pool

    def hybrid_forward(self, F, x, gain):
        h = self.act(self.norm(self.conv(x)))
        return self.head(getattr(F, self.pool)(h, axis=(2, 3)) * gain), self.sign(h)


def test_a_faithful_port_that_has_not_been_initialised():
    port = Port()
    report = gs.diff(VERSION_1, port)
    assert_clean(report)
    assert [layer.parameter_grad is not None for layer in report.layers] == [True] * 4 + [False] * 2
    assert port.conv.weight.shape == (3, 0, 3, 3)


def test_a_hybridized_port_keeps_its_weights_and_its_graph():
    block, x = Port(), mx.nd.ones((1, 2, 4, 4))
    block.initialize()
    block.hybridize()
    before = block(x, mx.nd.ones((1, 3)))[0].asnumpy()
    assert_clean(gs.diff(VERSION_1, block))
    assert block._active
    assert (block(x, mx.nd.ones((1, 3)))[0].asnumpy() == before).all()


@pytest.mark.parametrize(
    ("change", "code", "layer"),
    [
        ({"sign": nn.HybridLambda(lambda F, x: F.sign(x))}, "input-grad", "sign"),
        ({"norm": nn.BatchNorm(epsilon=1e-3)}, "forward", "norm"),
        ({"pool": "sum"}, "forward", ""),
    ],
)
def test_faults_are_pinned(change, code, layer):
    report = gs.diff(VERSION_1, Port(**change))
    assert (faulty(report), found(report, "error")) == ([layer], [(code, layer or "(model)")])


def test_mxnet_cannot_be_the_reference():
    with pytest.raises(gs.GradsmithError, match="needs a torch Module or a MindSpore Cell"):
        gs.record(Port(), mx.nd.ones(1))
