import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

import gradsmith as gs


class Sign(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return (x >= 0) * 2 - 1

    def backward(self, dy):
        (x,) = self.saved_tensors
        return dy * (x.abs() <= 1)


class Overwrites(Sign):
    def backward(self, dy):
        dy *= self.saved_tensors[0].abs() <= 1
        return dy


class Ignores(Sign):
    def backward(self, dy):
        return self.saved_tensors[0].abs() <= 1


class TooMany(Sign):
    def backward(self, dy):
        return dy, dy


class Crashes(Sign):
    def backward(self, dy):
        return dy * self.window


class Skips(gluon.Block):
    def forward(self, x):
        return Sign().forward(x)


class ClampsItsInput(Sign):
    def forward(self, x):
        x[:] = x.clip(-1, 1)
        return super().forward(x)


class KeepsItsMask(autograd.Function):
    def forward(self, x):
        KeepsItsMask.mask = x > 0
        return x.relu()

    def backward(self, dy):
        return dy * KeepsItsMask.mask


class Backwards(Sign):
    def backward(self, dy):
        return -dy


class Rbf(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return F.exp(-x * x)


def faults(report):
    return {finding.code for finding in report.findings if finding.severity != "note"}


@pytest.mark.parametrize(
    ("subject", "code", "line"),
    [
        (Overwrites, "mutates-grad", "dy *= "),
        (Ignores(), "ignores-grad", "return self.saved_tensors[0].abs() <= 1"),
        (TooMany, "grad-count", "return dy, dy"),
        (lambda x: Crashes()(x), "crash", "self.window"),
        (Skips, "bypassed-rule", "Sign().forward(x)"),
        (KeepsItsMask, "shared-state", "return dy * KeepsItsMask.mask"),
        (Backwards, "opposes-value", "return -dy"),
        (ClampsItsInput, "mutates-input", "x[:] = x.clip(-1, 1)"),
    ],
)
def test_a_fault_is_named_with_its_line(subject, code, line):
    (finding, *_) = gs.check(subject).findings
    assert finding.code == code
    assert line in finding.message


def test_the_built_in_selu_has_a_wrong_gradient_below_zero():
    (finding,) = gs.check(lambda x: nd.LeakyReLU(x, act_type="selu"), nd.array([-1, 2])).findings
    assert finding.code == "wrong-grad"
    assert "x = -1 and dy = 1, the gradient of `x` is 0.590" in finding.message
    assert "give 0.646" in finding.message


def test_round_differs_from_ours_only_at_ties():
    report = gs.check(
        lambda x: x + nd.stop_gradient(x.round() - x), nd.array([0.3]), against=gs.ops.round_ste
    )
    assert faults(report) == {"value-mismatch"}
    assert "only at edges. At x = 0.5, it is 1, and should be 0." in report.findings[0].message


def test_sound_ops_are_not_blamed():
    block = Rbf()
    block.hybridize()
    assert not faults(gs.check(block, against=gs.ops.rbf))
    assert block._active
    assert not faults(gs.check(Sign, against=gs.ops.sign_ste))
    assert not faults(gs.check(gluon.nn.Dropout(0.5)))
    assert not faults(gs.check(gluon.nn.Dense(3), nd.ones((2, 4))))


def test_a_block_and_the_generator_are_left_alone():
    block = gluon.nn.HybridSequential()
    block.add(gluon.nn.Dense(3, in_units=4), gluon.nn.BatchNorm(in_channels=3))
    block.initialize()
    before = {name: one.data().asnumpy() for name, one in block.collect_params().items()}
    mx.random.seed(5)
    expected = nd.random.uniform(shape=3).asnumpy()
    mx.random.seed(5)
    report = gs.check(block)
    assert np.array_equal(nd.random.uniform(shape=3).asnumpy(), expected)
    assert not faults(report)
    assert all(one["compared"] for one in report._data()["inputs"] if one["name"] in ("0.weight", "1.gamma"))
    for name, parameter in block.collect_params().items():
        assert np.array_equal(parameter.data().asnumpy(), before[name])
        assert parameter.grad_req == "null" or not parameter.grad().asnumpy().any()
