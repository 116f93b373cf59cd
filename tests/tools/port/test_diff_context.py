"""Faults that no layer shows when it runs alone, and faults that the recorded values hardly show."""

import collections

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.tools.port.recorded import assert_clean, faulty, found
from tests.tools.port.test_diff import chain, compare
from tests.tools.port.test_diff_noise import Cell, jitter
from tests.tools.port.test_diff_noise import compare as compare_noise
from tests.tools.watch.models import Net, apply, data


def fix_of(report):
    return next(one.fix for one in report.findings if one.severity == "error")


class Shaper(nn.Module):
    def forward(self, x, mode="sin", gain=None, flip=False, add=None, times=None):
        y = getattr(torch, mode)(x) * (gain or 1) * (-1 if flip else 1)
        return (y if add is None else y + add) * (1 if times is None else times)


@pytest.mark.parametrize(
    ("theirs", "right", "wrong"),
    [
        ({"mode": "cos"}, {"mode": "cos"}, {"mode": "tanh"}),
        ({"mode": "cos"}, {"mode": "cos", "gain": 1}, {}),
        ({}, {"flip": False}, {"flip": True}),
        ({"gain": None}, {"gain": 1.0}, {"gain": 2.0}),
        ({"gain": 2.0}, {"gain": 2}, {"gain": None}),
        ({"add": torch.full((6,), 2.0)}, {"add": torch.full((6,), 2.0)}, {"times": torch.full((6,), 2.0)}),
    ],
)
def test_a_child_that_gets_other_arguments(theirs, right, wrong):
    def build(keywords):
        return Net(lambda self, x: self.f(x, **keywords), f=Shaper())

    assert_clean(compare(build(theirs), build(right)))
    report = compare(build(theirs), build(wrong))
    assert faulty(report) == [""]
    assert f"`{next(iter(theirs or wrong))}`" in fix_of(report)


def test_a_child_that_overwrites_what_its_parent_still_needs():
    def build(in_place, forward=lambda self, x: self.act(y := x * 2) + y):
        return Net(forward, act=nn.ReLU(in_place))

    report = compare(build(False), build(True))
    assert (faulty(report), "in place" in fix_of(report)) == ([""], True)
    assert_clean(compare(build(False), build(True, lambda self, x: self.act(x * 2) + x * 2)))


@pytest.mark.parametrize("is_in_child", [False, True])
def test_a_mask_of_the_same_values_in_another_dtype(is_in_child):
    def build(cast):
        def forward(self, x):
            mask = self.mask(x)
            return self.attend(x, x, x, attn_mask=mask if is_in_child else cast(mask))[0]

        make = apply(lambda x: (cast if is_in_child else torch.clone)(torch.ones(5, 5).triu(1) > 0))
        return Net(forward, mask=make, attend=nn.MultiheadAttention(6, 2))

    assert faulty(compare(build(torch.Tensor.bool), build(torch.Tensor.float))) == [""]


def test_a_cache_that_only_the_port_keeps():
    def build(scale, is_cached):
        def forward(self, x):
            if self._scale is None or not is_cached:
                self._scale = scale(x.detach())
            return x * self._scale

        block = nn.Sequential(Net(forward, _scale=None))
        return Net(lambda self, x: self.block(x) + self.block(x + 1), block=block)

    assert_clean(compare(build(torch.ones_like, False), build(torch.ones_like, True)))
    report = compare(build(torch.mean, False), build(torch.mean, True))
    assert (faulty(report), "keeps state" in fix_of(report)) == ([""], True)


def test_a_checkpoint_around_a_child_that_runs_only_once():
    def build(call, **keywords):
        return Net(lambda self, x: call(lambda x: self.f(self.f(x) + 1, **keywords).sin(), x), f=Shaper())

    port = build(lambda f, x: checkpoint(f, x, use_reentrant=False), gain=1)
    assert_clean(compare(build(lambda f, x: f(x)), port))


def test_an_overwrite_that_the_reference_has_too():
    model = Net(
        lambda self, x: self.sign(self.clip(y := x * 2) + y),
        clip=nn.Hardtanh(inplace=True),
        sign=apply(torch.sign),
    )
    assert_clean(compare(model, model))


class Scaled(collections.namedtuple("Scaled", "values scale")):
    """A container that converts its fields and has methods, as Brevitas's quantised tensors do."""

    def __new__(cls, values, scale):
        return super().__new__(cls, values, torch.as_tensor(scale))

    def real(self):
        return self.values * self.scale


def test_layers_that_pass_a_container_of_their_own():
    def build(function):
        return nn.Sequential(apply(lambda x: Scaled(x * 1, 0.5)), apply(lambda pair: function(pair.real())))

    report = compare(build(torch.sin), build(torch.sin))
    assert (report.ok, report.skipped) == (True, ["1"])
    assert faulty(compare(build(torch.sin), build(torch.cos))) == [""]


def test_a_constant_that_a_module_keeps_out_of_checkpoints():
    class Constant(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.register_buffer("value", torch.tensor(value))

        def forward(self, x):
            return x * self.value

        def state_dict(self, *args, **kwargs):
            return {}

    assert found(compare(Constant(4.0), Constant(3.0)), "error") == [("unsaved-buffer", "value")]


def test_a_child_that_has_to_run_takes_its_own_noise():
    def build(in_place):
        return Net(lambda self, x: jitter(self.drop(x * 2)), drop=nn.Dropout(0.5, in_place))

    report = compare(build(False), build(True))
    assert (report.ok, report.findings) == (True, [])


@pytest.mark.parametrize("change", [lambda one: one.eval(), lambda one: setattr(one[0], "eps", 0.5)])
def test_a_parent_that_changes_its_child(change):
    def build(before):
        def forward(self, x):
            before(self.norm)
            return self.norm(x)

        return nn.Sequential(Net(forward, norm=nn.Sequential(nn.BatchNorm1d(6))), nn.Tanh())

    plain, changing = build(lambda one: None), build(change)
    assert faulty(compare(plain, changing)) == ["0"]
    assert faulty(compare(changing, plain)) == ["0"]
    assert compare(changing, changing).ok


def test_a_parent_that_updates_its_childs_weight():
    def build(rate):
        def forward(self, x):
            self.book.weight.data.lerp_(x.detach().mean(0), rate)
            return x * 1

        return Net(forward, book=nn.Embedding(3, 6).requires_grad_(False))

    assert_clean(compare(build(0.1), build(0.1)))
    assert found(compare(build(0.1), build(0.9)), "error") == [("buffer-update", "(model)")]


def spiking(decay=0.9, alpha=2.0, hold=lambda v: v):
    def fire(self, x):
        h = self.decay * self.v + x
        spike = gs.ops.spike_atan(h - 0.5, alpha=alpha)
        self.v = hold(h * (1 - spike))
        return spike

    stage = nn.Sequential(nn.Sequential(nn.Linear(6, 6), Net(fire, v=0, decay=decay)))
    return Net(lambda self, x: sum(self.stage(step) for step in x), stage=stage)


@pytest.mark.parametrize("hold", [lambda v: v, torch.Tensor.detach])
def test_a_layer_with_hidden_state_is_tested_with_all_its_calls(hold, tmp_path):
    torch.manual_seed(0)
    gs.record(spiking(hold=hold), data(3, 5, 6)).save(path := tmp_path / "file")
    report = gs.diff(path, spiking(hold=hold))
    assert (report.ok, "stage.0.1" in report.skipped) == (True, True)
    report = gs.diff(path, spiking(0.5, hold=hold))
    assert (faulty(report), "`stage.0.1` differ: `decay` is 0.9" in fix_of(report)) == ([""], True)
    assert ("input-grad", "(model)") in found(gs.diff(path, spiking(alpha=3.0, hold=hold)), "error")


def test_hidden_state_in_a_mindspore_parameter():
    def integrate(self, x):
        self.total = self.total * 0.5 + x.detach()
        return self.total * x

    class Integrator(ms.nn.Cell):
        def __init__(self, decay):
            super().__init__()
            self.decay, self.total = decay, ms.Parameter(np.zeros((5, 6), np.float32), requires_grad=False)

        def construct(self, x):
            total = self.total * self.decay + ms.ops.stop_gradient(x)
            self.total.assign_value(ms.ops.stop_gradient(total))
            return total * x

    def port(decay):
        model = Cell(lambda x: model.cell(model.cell(x)))
        model.cell = Integrator(decay)
        return model

    reference = Net(lambda self, x: self.cell(self.cell(x)), cell=Net(integrate, total=0))
    recording = gs.record(reference, data())
    assert (gs.diff(recording, port(0.5)).ok, faulty(gs.diff(recording, port(0.6)))) == (True, [""])


@pytest.mark.parametrize("hold", [lambda v: v, torch.Tensor.detach])
def test_a_loss_that_a_child_leaves_on_itself(hold):
    def build(weight):
        def penalise(self, x):
            self.loss = hold(weight * x.square().mean())
            return x.sin()

        inner = nn.Sequential(nn.Linear(6, 6), Net(penalise))
        return Net(lambda self, x: self.inner(x).sum() + self.inner[1].loss, inner=inner)

    report = compare(build(0.25), build(0.25))
    assert (report.ok, "" in report.skipped) == (True, False)
    assert faulty(compare(build(0.25), build(1.0))) == [""]


def test_a_number_among_the_results():
    def build(size):
        return Net(lambda self, x: (y := self.f(x))[0] * y[1], f=apply(lambda x: (x * 1, size(x).item())))

    assert_clean(compare(build(torch.norm), build(lambda x: x.square().sum().sqrt())))
    assert faulty(compare(build(torch.norm), build(torch.sum))) == ["f"]


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_a_mask_does_not_hide_the_elements_that_it_lets_through(fill):
    def build(slope):
        mask = torch.full((6, 6), fill).triu(1)
        return Net(lambda self, x: self.softmax(x + slope * torch.arange(6) + mask), softmax=nn.Softmax(-1))

    assert_clean(compare(build(0.01), build(0.01 + 1e-8), data(6, 6)))
    assert faulty(compare(build(0.01), build(0.02), data(6, 6))) == [""]


def test_a_frozen_weight_that_the_recording_gives_no_gradient():
    def build(trains):
        return Net(lambda self, x: x * 1, extra=nn.Parameter(data(), trains))

    assert found(compare(build(True), build(False)), "warning") == [("trainable", "extra")]


@pytest.mark.parametrize(
    ("reference", "port", "code"),
    [
        (nn.LayerNorm(6), nn.LayerNorm(6, eps=0.99e-5), "setting"),
        (nn.Dropout(0.1).eval(), nn.Dropout(0.5), "setting"),
        (nn.BatchNorm1d(6).eval(), nn.BatchNorm1d(6, momentum=0.9), "setting"),
        (nn.Tanh(), apply(lambda x: x.tanh().bfloat16()), "coarse-dtype"),
        (*[apply(lambda x: x.detach() * torch.nan)] * 2, "nonfinite-value"),
    ],
)
def test_a_comparison_that_says_little_says_so(reference, port, code):
    report = compare(chain(reference), chain(port))
    assert (report.ok, (code, "1.1") in found(report, "note")) == (True, True)


def test_a_result_that_cannot_be_compared_is_named():
    model = apply(lambda x: (x * 1, torch.distributions.Normal(x, 1)))
    assert found(compare(model, model), "note") == [("unmatched-result", "(model)")]


def test_mindspore_noise_that_cannot_be_replaced_is_compared_by_its_spread():
    """`mint` draws in this way too, on the devices where it runs."""
    generator = np.random.default_rng(0)

    def port(width):
        return Cell(lambda x: x + ms.Tensor(generator.uniform(-width, width, x.shape).astype(np.float32)))

    report = compare_noise(jitter, port(0.5))
    assert found(report, "note") == [("unpaired-noise", "1")]
    assert_clean(report)
    assert faulty(compare_noise(jitter, port(0.8))) == ["1"]
