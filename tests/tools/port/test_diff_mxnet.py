"""A recording from torch serves a port in MXNet's environment, which has no torch."""

import mxnet as mx
import pytest
from mxnet.gluon import nn

import gradsmith as gs
from gradsmith.tools.convert import to_checkpoint
from tests.tools.port.recorded import VERSION_1, VERSION_2, assert_clean, faulty, found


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


class Noisy(nn.HybridBlock):
    """The port of `noisy_model` in test_record.py."""

    def __init__(self, rate=0.25, momentum=0.9):
        super().__init__()
        self.dense, self.norm, self.drop = nn.Dense(8), nn.BatchNorm(momentum=momentum), nn.Dropout(rate)

    def hybrid_forward(self, F, x, shift=0, gain=1):
        h = self.norm(self.dense(x))
        return self.drop(h) * gain, F.tanh(h + shift)


def test_noise_is_compared_by_its_spread_and_running_statistics_by_their_values():
    mx.random.seed(0)
    report = gs.diff(VERSION_2, Noisy())
    assert_clean(report)
    assert {("unpaired-noise", "drop"), ("buffer-update", "norm")} <= set(found(report, "note"))
    report = gs.diff(VERSION_2, Noisy(rate=0.6, momentum=0.1))
    assert found(report, "error") == [("buffer-update", "norm"), ("forward", "drop")]


def test_a_converted_checkpoint_loads_with_gluon(tmp_path):
    report = to_checkpoint(VERSION_2, Noisy(), None, tmp_path / "port.params")
    report.assert_ok(strict=True)
    port = Noisy()
    with pytest.raises(gs.GradsmithError, match="no values yet"):
        gs.diff(VERSION_2, port, lend=False)
    port.load_parameters(str(tmp_path / "port.params"))
    assert_clean(gs.diff(VERSION_2, port, lend=False))
