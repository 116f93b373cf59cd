"""The compression example, and MindSpore on either side of `gs.diff`."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn

import gradsmith as gs
from examples.port_compression import faults, port, reference
from tests.tools.port.recorded import assert_clean, faulty, found
from tests.tools.watch.models import Net, data


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("codec") / "reference.safetensors"
    model, args = reference.build()
    gs.record(model, *args).save(path)
    return path


def state_of(cell):
    tensors = [*cell.parameters_and_names(), *cell.named_buffers()]
    return {name: tensor.asnumpy().tolist() for name, tensor in tensors}, cell.training


def test_the_faithful_port_is_clean_and_left_as_it_was(recording):
    model = port.build()
    before = state_of(model)
    report = gs.diff(recording, model)
    assert_clean(report)
    assert len(report.layers) == 25
    assert "unpaired-noise" not in {finding.code for finding in report.findings}
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("fault", "layer"), faults.FAULTS.items(), ids=lambda one: getattr(one, "__name__", "")
)
def test_each_planted_fault_is_pinned_to_its_layer(recording, fault, layer):
    report = gs.diff(recording, faults.planted(fault))
    assert (report.first, faulty(report)) == (layer, [layer])


def test_a_parent_that_calls_construct_is_blamed_for_the_lost_rule():
    class Parent(nn.Cell):
        def __init__(self, directly):
            super().__init__()
            self.rule, self.directly = faults.Rule(), directly

        def construct(self, x, bound):
            return (self.rule.construct if self.directly else self.rule)(x, bound)

    theirs = Net(lambda self, x, bound: self.rule(x, bound), rule=gs.torch.Layer(gs.ops.lower_bound))
    recording = gs.record(theirs, data(), torch.full((5, 6), 0.11))
    assert_clean(gs.diff(recording, Parent(directly=False)))
    report = gs.diff(recording, Parent(directly=True))
    assert (found(report, "error"), found(report, "warning")) == (
        [("input-grad", "(model)")],
        [("not-called", "rule")],
    )


def test_a_rounding_after_a_convolution_in_one_layer_is_excused():
    class Quantised(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = ms.Parameter(np.zeros((16, 16, 3, 3), np.float32), "w")

        def construct(self, x):
            return gs.ops.round_ste(ms.ops.conv2d(x, self.w) * 100)

    weight = torch.nn.Parameter(data(16, 16, 3, 3))
    theirs = Net(lambda self, x: gs.ops.round_ste(torch.conv2d(x, self.w) * 100), w=weight)
    report = gs.diff(gs.record(theirs, data(2, 16, 32, 32)), Quantised())
    assert_clean(report)
    assert found(report, "note") == [("excused", "(model)")]


def test_a_missing_stop_gradient_before_a_child():
    class Parent(nn.Cell):
        def __init__(self, stop):
            super().__init__()
            self.a, self.b, self.stop = nn.Tanh(), nn.Dense(6, 6), stop

        def construct(self, x):
            return self.a(self.stop(x)) * self.b((x > 0).astype(x.dtype))

    members = {"a": torch.nn.Tanh(), "b": torch.nn.Linear(6, 6)}
    recording = gs.record(
        Net(lambda self, x: self.a(x.detach()) * self.b((x > 0).float()), **members), data()
    )
    assert_clean(gs.diff(recording, Parent(ms.ops.stop_gradient)))
    assert found(gs.diff(recording, Parent(lambda x: x)), "error") == [("input-grad", "(model)")]


def test_a_layer_that_raises_does_not_spoil_the_next():
    theirs = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LayerNorm(6))
    ours = nn.SequentialCell(faults.Rule(), nn.LayerNorm((6,), epsilon=1e-5))
    assert found(gs.diff(gs.record(theirs, data()), ours), "error") == [("raised", "0")]


def test_mindspore_as_the_reference_with_the_usual_renames():
    layers = (
        nn.Embedding(7, 4),
        nn.LayerNorm((4,), epsilon=1e-5),
        nn.Conv1d(3, 2, 1, has_bias=True),
        nn.PReLU(),
    )
    model = nn.SequentialCell(*layers, nn.Dropout(p=0.5)).set_train()
    before = state_of(model)
    recording = gs.record(model, ms.Tensor(np.array([[0, 1, 6], [2, 2, 5]], np.int32)))
    assert state_of(model) == before
    layers = torch.nn.Embedding(7, 4), torch.nn.LayerNorm(4), torch.nn.Conv1d(3, 2, 1), torch.nn.PReLU()
    report = gs.diff(recording, torch.nn.Sequential(*layers, torch.nn.Dropout()))
    assert_clean(report)
    assert len(report.layers) == 6
