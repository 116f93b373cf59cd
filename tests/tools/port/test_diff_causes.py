"""What `gs.diff` says of signatures, buffers, ties and several results, and how it names their causes."""

import json
import re

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.tools.port.recorded import assert_clean, faulty, found
from tests.tools.port.test_diff import chain, compare
from tests.tools.watch.models import Net, apply, data


def module(forward):
    return type("Layer", (nn.Module,), {"forward": forward})()


def finding(report, code):
    return next(one for one in report.findings if one.code == code)


def buffered(value, persistent=True, forward=lambda self, x: x.clamp(min=self.bound)):
    layer = Net(forward)
    layer.register_buffer("bound", torch.tensor(value), persistent)
    return chain(layer)


def test_keywords_go_by_name_and_one_that_the_port_lacks_is_a_note():
    def build(forward, call):
        return Net(call, f=module(forward))

    reference = build(
        lambda self, x, scale=1, shift=0, cache=False, at=None: x * scale + shift,
        lambda self, x: self.f(x, shift=3, cache=False, at=torch.arange(2)),
    )

    def port(call, forward=lambda self, x, scale=1, shift=0: x * scale + shift):
        return compare(reference, build(forward, call))

    for call in (lambda self, x: self.f(x, shift=3), lambda self, x: self.f(x, 1, 3)):
        assert_clean(report := port(call))
        assert found(report, "note") == [("unmatched-argument", "f")]
    for call in (lambda self, x: self.f(x, 3), lambda self, x: self.f(x)):
        assert faulty(port(call)) == [""]
    assert_clean(port(lambda self, x: self.f(x, 3), lambda self, x, offset=0: x + offset))
    assert faulty(port(lambda self, x: self.f(x), lambda self, x: x * 1)) == ["f"]


def test_a_tensor_that_only_the_port_passes_has_to_change_nothing():
    def build(mask):
        return Net(
            lambda self, x: self.f(x, mask), f=apply(lambda x, mask: x * (1 if mask is None else mask))
        )

    assert_clean(compare(build(None), build(torch.ones(6))))
    assert faulty(compare(build(None), build(torch.eye(6)[0]))) == [""]


@pytest.mark.parametrize("training", [False, True])
def test_mindspores_transformer_layer(training):
    reference = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).train(training)
    recording = gs.record(reference, data(2, 5, 8))
    report = gs.diff(recording, ms.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    assert_clean(report)
    assert "unpaired-noise" not in dict(found(report, "note"))
    port = ms.nn.TransformerEncoderLayer(8, 2, 16, layer_norm_eps=0.01, batch_first=True)
    assert faulty(gs.diff(recording, port)) == ["norm1", "norm2"]


@pytest.mark.parametrize(("theirs", "ours"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("values", [(0.11, 5.0), (-1e9, -1e6)])
def test_a_buffer_that_no_checkpoint_would_mend(theirs, ours, values):
    report = compare(buffered(values[0], theirs), buffered(values[1], ours))
    assert (found(report, "error"), faulty(report)) == ([("unsaved-buffer", "1.1.bound")], ["1.1"])
    assert_clean(compare(buffered(values[0], theirs), buffered(values[0], ours)))
    assert_clean(compare(buffered(values[0]), buffered(values[1])))


def test_a_weight_that_one_side_lacks():
    biased, plain = chain(nn.Linear(6, 6)), chain(nn.Linear(6, 6, bias=False))
    nn.init.zeros_(biased[1][1].bias)
    for pair in ((biased, plain), (plain, biased)):
        report = compare(*pair)
        assert (found(report, "error"), faulty(report)) == ([("unmatched-weight", "1.1.bias")], ["1.1"])
    for value in ([], [0.5]):
        report = compare(buffered(value, forward=lambda self, x: x * 0.5), chain(apply(lambda x: x / 2)))
        assert_clean(report)
        assert found(report, "note") == [("unmatched-weight", "1.1.bound")]


@pytest.mark.parametrize("tied", [1, 64])
@pytest.mark.parametrize("bound", [0.11, 6.0, torch.tensor(0.2).sqrt()])
def test_an_exact_tie_is_no_rounding(bound, tied):
    x = data(64).abs() + bound + 1
    x[:tied] = bound

    def build(function):
        return Net(lambda self, x: function(x, torch.as_tensor(self.bound)), bound=bound)

    reference, port = build(gs.ops.lower_bound), build(torch.maximum)
    if torch.is_tensor(bound) and tied == 1:
        for model in (reference, port):
            del model.bound
            model.register_buffer("bound", bound)
    assert found(compare(reference, port, x), "error") == [("input-grad", "(model)")]


def test_each_wrong_result_is_named_and_gradients_are_still_compared():
    reference = apply(lambda x: (x.sin(), x.cos(), x.exp()))
    report = compare(reference, apply(lambda x: (x.tan(), x[1:], x * 2)))
    assert re.findall("result `(.)`", finding(report, "forward").message) == ["1", "0", "2"]
    assert found(compare(reference, apply(lambda x: (x.tan(), x.cos(), x.exp()))), "error") == [
        ("forward", "(model)")
    ]
    report = compare(reference, apply(lambda x: (x.tan(), x.cos().detach() + (x - x.detach()), x.exp())))
    assert re.findall("from its result `(.)`", finding(report, "input-grad").message) == ["1"]
    report = compare(reference, apply(lambda x: (x.detach(),) * 3))
    assert found(report, "error") == [("forward", "(model)"), ("input-grad", "(model)")]


def test_updates_to_buffers():
    recording = gs.record(nn.BatchNorm2d(3), data(4, 3, 2, 2))
    assert_clean(gs.diff(recording, ms.nn.BatchNorm2d(3, momentum=0.9)))
    report = gs.diff(recording, ms.nn.BatchNorm2d(3, momentum=0.1))
    assert (found(report, "error"), report.first) == ([("buffer-update", "(model)")], "")
    assert (
        "takes 0.9 of each batch's statistics, and the reference 0.1" in finding(report, "buffer-update").fix
    )

    def rebinding(self, x):
        self.bound = 0.9 * self.bound + 0.1 * x.detach().max()
        return x * 1

    moving, still = buffered(1.0, forward=rebinding), buffered(1.0, forward=lambda self, x: x * 1)
    assert_clean(compare(moving, buffered(2.0, forward=rebinding)))
    for pair in ((moving, still), (still, moving)):
        assert found(compare(*pair), "error") == [("buffer-update", "1.1")]


def test_a_start_that_is_plainly_not_random():
    def build(values):
        return Net(lambda self, x: x[:, :3] * self.q, q=nn.Parameter(torch.as_tensor(values)))

    assert found(compare(build([-10.0, 0, 10]), build([-10.0] * 3)), "note") == [("initial-value", "q")]
    assert found(compare(build([-10.0, 0, 10]), build([-10.0, 0, 10])), "note") == []
    assert found(compare(build(data(3)), build([-10.0] * 3)), "note") == []


def test_hints_name_the_cause():
    report = gs.diff(gs.record(nn.LeakyReLU(), data()), ms.nn.LeakyReLU())
    assert "`negative_slope` is 0.01 in the reference, and `alpha` is 0.2" in finding(report, "forward").fix
    port = Net(lambda self, x: x @ self.weight, weight=nn.Parameter(torch.zeros(6, 6)))
    assert "matches if transposed" in finding(compare(nn.Linear(6, 6, bias=False), port), "forward").fix
    assert "transposed" not in str(
        compare(nn.Linear(6, 6, bias=False), Net(lambda self, x: x @ self.weight * 2, weight=port.weight))
    )
    assert "MindSpore" not in str(compare(chain(nn.Tanh()), chain(apply(lambda x: x.tanh().detach()))))


def test_ten_causes_over_a_hundred_layers():
    pairs = [
        lambda: (nn.LeakyReLU(), nn.LeakyReLU(0.2)),
        lambda: (nn.GELU(), nn.GELU("tanh")),
        lambda: (nn.LayerNorm(6), nn.LayerNorm(6, eps=0.01)),
        lambda: (nn.BatchNorm1d(6), nn.BatchNorm1d(6, momentum=0.9)),
        lambda: (nn.Linear(6, 6), nn.Linear(6, 6, bias=False)),
        lambda: (nn.Dropout(0.1), nn.Dropout(0.2)),
        lambda: (nn.Tanh(), apply(lambda x: x.tanh().detach())),
        lambda: (nn.PReLU(), nn.PReLU().requires_grad_(False)),
        lambda: (nn.ELU(), apply(lambda x: x.absent)),
        lambda: (nn.RMSNorm(6), nn.RMSNorm(5)),
    ]
    torch.manual_seed(0)
    report = compare(
        *(nn.Sequential(*side) for side in zip(*(pair() for pair in pairs * 10), strict=True)), data(32, 6)
    )
    assert faulty(report) == [str(index) for index in range(100)]
    entries = re.findall(r"(?m)^(error|warning|note) \S+ at (\d*)", str(report))
    assert sorted(where for severity, where in entries if severity == "error") == list("0123456789")
    assert len(entries) <= 15
    assert "The same at 10, 20, 30, 40, 50, 60 and 3 more." in str(report)
    saved = json.loads(report._json())
    assert sorted(place for cause in saved["causes"] for place in cause) == list(range(len(report.findings)))


def test_a_keras_model_is_told_what_is_supported():
    import keras

    with pytest.raises(gs.GradsmithError, match=r"is a keras model.\n.*only these frameworks: .*mindspore"):
        gs.diff(gs.record(nn.Tanh(), data()), keras.Sequential([keras.layers.ReLU()]))


def test_a_function_in_names_lays_out_a_weight_and_its_gradient():
    def port(forward):
        return Net(forward, kernel=nn.Parameter(torch.zeros(6, 2)))

    reference, right = nn.Linear(6, 2, bias=False), port(lambda self, x: x @ self.kernel)
    assert (
        "np.transpose" in finding(compare(reference, right, names={"weight": "kernel"}), "weight-shape").fix
    )
    names = {"weight": ("kernel", np.transpose)}
    assert_clean(compare(reference, right, names=names))
    frozen = port(lambda self, x: x @ self.kernel.detach())
    assert found(compare(reference, frozen, names=names), "error") == [("parameter-grad", "(model)")]
    report = compare(
        reference, port(lambda self, x: x @ self.kernel / 2), names={"weight": ("kernel", lambda w: 2 * w.T)}
    )
    assert (report.ok, found(report, "note")) == (True, [("converted", "weight")])
    for names, message in (
        ({"weight": ("kernel", lambda w: w[9])}, "fails on its array"),
        ({"": ("", abs)}, "is a module"),
    ):
        with pytest.raises(gs.GradsmithError, match=message):
            compare(reference, right, names=names)
