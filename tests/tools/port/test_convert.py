"""`gs.convert`, `lend=False`, and the commands that take a port from a recording to a checkpoint."""

import os
import sys

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from examples.port_compression import train
from gradsmith.cli import main
from tests.processes import ROOT
from tests.tools.port.recorded import assert_clean, faulty, found
from tests.tools.watch.models import Net, data

MODELS = """
import mindspore as ms
import numpy as np
import torch

def in_torch(width=3):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, width, 1), torch.nn.BatchNorm2d(width))
    model.register_buffer("table", torch.arange(4.0))
    model.register_buffer("same", torch.ones(1))
    return model

def in_mindspore():
    model = ms.nn.SequentialCell(ms.nn.Conv2d(2, 3, 1, has_bias=True), ms.nn.BatchNorm2d(3))
    model.register_buffer("table", ms.Tensor(np.full(4, 7, np.float32)))
    model.register_buffer("same", ms.Tensor(np.ones(1, np.float32)))
    return model

def narrow():
    return in_torch(2)

def from_torch():
    return in_torch(), torch.randn(4, 2, 3, 3)

def from_mindspore():
    return in_mindspore(), (ms.ops.randn(4, 2, 3, 3),)

def unfit():
    return in_torch(), {"absent": 1}

def torch_loaded():
    model = in_torch()
    model.load_state_dict(torch.load("port.pt"))
    return model
"""


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    (tmp_path / "both.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gradsmith", *line.split()])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, " ".join("".join(capfd.readouterr()).split())

    return run


def test_a_port_that_loaded_nothing_fails_until_it_is_converted():
    reference, port = (nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.BatchNorm1d(4)) for _ in range(2))
    reference(data())
    recording, weight, before = gs.record(reference, data()), port[0].weight, port[0].weight.clone()
    assert_clean(gs.diff(recording, port))
    report = gs.diff(recording, port, lend=False)
    assert (faulty(report), str(report).count("\nerror ")) == (["0", "2"], 1)
    assert ("weight-value", "2.running_mean") in found(report, "error")
    assert torch.equal(weight, before)
    assert gs.convert(recording, port).findings == []
    torch.testing.assert_close(port.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert port[0].weight is weight
    assert_clean(gs.diff(recording, port, lend=False))


def test_what_does_not_fit_is_named_and_the_rest_is_converted():
    reference = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2), nn.PReLU(init=1e6))
    port = nn.Sequential(
        Net(None, kernel=nn.Parameter(torch.zeros(6, 4))), nn.Linear(3, 2), nn.PReLU().half()
    )
    report = gs.convert(gs.record(reference, data()), port, {"0.weight": ("0.kernel", np.transpose)})
    assert found(report, "error") == [
        ("unmatched-weight", "0.bias"),
        ("weight-shape", "1.weight"),
        ("weight-value", "2.weight"),
    ]
    assert torch.equal(port[0].kernel, reference[0].weight.T)
    assert torch.equal(port[1].bias, reference[1].bias)


def test_a_function_that_fails_leaves_the_port_as_it_was():
    port = nn.Linear(6, 2)
    before = port.weight.clone()
    with pytest.raises(gs.GradsmithError, match="`bias` fails"):
        gs.convert(gs.record(nn.Linear(6, 2), data()), port, {"bias": ("bias", lambda values: None)})
    assert torch.equal(port.weight, before)


def test_the_buffers_that_mindspores_loader_drops_are_named(command):
    assert command("record both.py:from_torch -o file")[0] == 0
    code, said = command("convert file both.py:in_mindspore -o port.ckpt")
    assert (code, "warning not-loaded at table" in said, "note not-loaded at same" in said) == (0, True, True)
    assert ms.load_checkpoint("port.ckpt")["table"].asnumpy().tolist() == [0, 1, 2, 3]
    assert sorted(set(os.listdir()) - {"__pycache__"}) == ["both.py", "file", "port.ckpt"]


def test_from_mindspore_to_torch(command):
    assert command("record both.py:from_mindspore -o file")[0] == 0
    assert command("diff file both.py:in_torch --no-lend")[0] == 1
    assert command("convert file both.py:in_torch -o port.pt --strict")[0] == 0
    assert command("diff file both.py:torch_loaded --no-lend --strict")[0] == 0


def test_nothing_is_written_or_lost_on_bad_input(command, tmp_path):
    command("record both.py:from_torch -o file")
    (tmp_path / "old").write_text("old")
    for line, code, message in [
        ("convert file both.py:narrow -o old", 1, "was not written"),
        ("convert file both.py:in_mindspore -o old", 2, "-o old.ckpt"),
        ("convert file both.py:in_torch -o file", 2, "the recording itself"),
        ("convert file both.py:in_torch -o absent/port.pt", 2, "Cannot write"),
        ("record both.py:in_torch -o old", 2, "return model, (x,)"),
        ("record both.py:unfit -o old", 2, "raises TypeError"),
    ]:
        actual, said = command(line)
        assert (actual, message in said) == (code, True), said
    assert (tmp_path / "old").read_text() == "old"
    assert sorted(set(os.listdir()) - {"__pycache__"}) == ["both.py", "file", "old"]


def test_the_codec_goes_all_the_way(command):
    for line in train.__doc__.splitlines():
        if line.startswith("gradsmith "):
            code, said = command(line.removeprefix("gradsmith ").replace("examples/", f"{ROOT}/examples/"))
            assert (code, "skipped" in said, "unpaired" in said) == (0, False, False), said
    theirs, ours = np.array(train.main("codec.ckpt")).T
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    assert ours[-1] < 0.8 * ours[0]
