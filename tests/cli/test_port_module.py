"""`gradsmith port` on a Module: the drop-in class, proved against the original by `gs.diff`."""

import importlib
import sys

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from examples.port_compression.reference import LowerBound
from gradsmith.compiler.source import load_module
from tests.cli.test_port import port  # noqa: F401
from tests.conformance.backends.mindspore import graph_mode
from tests.processes import MXNET_PYTHON, run_python
from tests.tools.port.recorded import assert_clean
from tests.tools.watch.models import data


class NoisyGain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.5, 1.25, 3]))
        self.act = nn.Sequential(nn.PReLU())
        self.bound = LowerBound(-0.5)
        self.register_buffer("offset", torch.tensor(0.1))

    def forward(self, x):
        y = self.bound(self.act(x * self.gain.view(1, -1, *[1] * (x.dim() - 2)) + self.offset))
        return y + torch.rand_like(y) if self.training else y.round()


@pytest.fixture
def ported(port, tmp_path):  # noqa: F811
    def run(target):
        name = f"drop_in_{target}"
        code, _, err = port(f"{__name__}:NoisyGain", "--to", target, "-o", f"{name}.py")
        assert (code, err) == (0, "")
        sys.path.insert(0, str(tmp_path))
        return name

    return run


@pytest.mark.parametrize("target", ["torch", "mindspore"])
def test_it_has_the_same_state_and_follows_the_mode_and_the_rank(ported, target):
    kind = importlib.import_module(ported(target)).NoisyGain
    for training, shape in ((True, (4, 3, 3)), (False, (5, 3))):
        report = gs.diff(gs.record(NoisyGain().train(training), data(*shape)), kind(), lend=False)
        assert_clean(report)
        assert "unmatched-weight" not in {finding.code for finding in report.findings}
    assert set(kind().state_dict()) == set(NoisyGain().state_dict())
    if target == "mindspore":
        x, layer = data(2, 3, 3), kind()
        assert {one.name for one in layer.get_parameters()} == set(NoisyGain().state_dict())
        with graph_mode():
            compiled = layer(ms.Tensor(x.numpy()))
        assert compiled.asnumpy().tolist() == NoisyGain().eval()(x).tolist()


class Mask(nn.Module):
    """Its weight is tied, its result is wide, and a parameter of its call has its name."""

    def __init__(self):
        super().__init__()
        self.first = self.second = nn.PReLU()

    def forward(self, x, mask=1.0):
        return self.second(self.first(x)).float() * mask * (2 if self.training else 1)


def test_tied_weights_names_and_dtypes_are_kept(port):  # noqa: F811
    layer, original = load_module(port(f"{__name__}:Mask", "--to", "torch")[1], {}).Mask(), Mask()
    layer.load_state_dict(original.state_dict())
    assert layer.first.weight is layer.second.weight
    in_mindspore = load_module(port(f"{__name__}:Mask", "--to", "mindspore")[1], {}).Mask()
    assert in_mindspore.first.weight is in_mindspore.second.weight
    assert in_mindspore(ms.Tensor([-16.0, 3.0])).asnumpy().tolist() == [-1, 3]
    x = torch.tensor([-16, 3], dtype=torch.bfloat16)
    torch.testing.assert_close(layer.bfloat16()(x, 3.0), original.bfloat16()(x, 3.0))


def test_a_target_without_classes_takes_the_mode_as_an_option(port):  # noqa: F811
    op = load_module(port(f"{__name__}:Mask", "--to", "gradsmith")[1], {}).Mask
    assert (op(-16.0, 0.25), op(-16.0, 0.25, training=False)) == (-2, -1)


def test_in_tensorflow(ported):
    layer, x = importlib.import_module(ported("tensorflow")).NoisyGain(), data(2, 3, 3)
    assert [weight.name for weight in layer.trainable_weights] == ["gain", "act.0.weight"]
    assert np.array_equal(layer(x.numpy()), NoisyGain().eval()(x).detach())


def test_in_mxnet(ported, tmp_path):
    x = data(2, 3, 3)
    code = f"""
        import mxnet as mx
        layer = __import__("{ported("mxnet")}").NoisyGain()
        layer.initialize()
        layer.hybridize()
        layer.save_parameters("file")
        print(sorted(mx.nd.load("file")), layer(mx.nd.array({x.tolist()})).asnumpy().tolist())
    """
    names = ["act.0.weight", "bound.bound", "gain", "offset"]
    assert f"{names} {NoisyGain().eval()(x).tolist()}" in run_python(code, python=MXNET_PYTHON, cwd=tmp_path)
