"""`gs.diff` with torch on both sides, where a faithful port is exact and each fault is ours."""

import collections
import copy
import dataclasses
import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.tools.port.recorded import assert_clean, faulty, found
from tests.tools.watch.models import Net, apply, data, mlp


def compare(reference, port, *args, names=None, **kwargs):
    return gs.diff(gs.record(reference, *(args or [data()]), kwargs=kwargs), port, names)


def chain(middle):
    return nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Tanh(), middle), nn.Linear(6, 2))


def with_slope(slope):
    return apply(lambda x: x.detach() + (x - x.detach()) * slope)


def test_a_fault_does_not_smear_over_other_layers():
    report = compare(chain(nn.GELU()), chain(nn.GELU("tanh")))
    assert (report.first, faulty(report), found(report, "error")) == ("1.1", ["1.1"], [("forward", "1.1")])
    assert [layer.name for layer in report.layers] == ["0", "1.0", "1.1", "1", "2", ""]
    assert report.layers[0].parameter_grad == report.layers[4].forward == 0
    assert "FAULT" in str(report)
    assert json.loads(report._json())["first"] == "1.1"


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1.01), (1, 0), (0, 1)])
def test_a_wrong_gradient_under_a_right_value(ours, theirs):
    reference, port = (with_slope(slope) if slope else apply(torch.Tensor.detach) for slope in (ours, theirs))
    assert found(compare(chain(reference), chain(port)), "error") == [("input-grad", "1.1")]


def test_a_frozen_or_detached_weight():
    port = chain(nn.PReLU().requires_grad_(False))
    assert found(compare(chain(nn.PReLU()), port), "error") == [("parameter-grad", "1.1")]
    assert found(compare(port, chain(nn.PReLU())), "warning") == [("trainable", "1.1.weight")]


@pytest.mark.parametrize(
    ("forward", "code"),
    [
        (lambda self, x: self.b(self.a(x), 2) + x, "forward"),
        (lambda self, x: self.b(self.a(x) * 3, 2), "forward"),
        (lambda self, x: self.b(self.a(x) * 3, 5) + x, "forward"),
        (lambda self, x: self.b(self.a(x).detach() * 3, 2) + x, "input-grad"),
        (lambda self, x: self.b(self.a(x) * 3, 2) + x.detach(), "input-grad"),
        (lambda self, x: (self.b(self.a(x) * 3, 2) + x)[1:], "forward"),
        (lambda self, x: None, "forward"),
        (lambda self, x: x.absent, "raised"),
    ],
)
def test_a_parent_is_blamed_for_its_own_code(forward, code):
    def build(forward):
        return chain(Net(forward, a=nn.Linear(6, 6), b=apply(torch.pow)))

    report = compare(build(lambda self, x: self.b(self.a(x) * 3, 2) + x), build(forward))
    assert (faulty(report), found(report, "error")) == (["1.1"], [(code, "1.1")])


def without_gradients(self, x):
    with torch.no_grad():
        target = self.b(self.a(x))
    return x * target


@pytest.mark.parametrize("child", [nn.Tanh, nn.PReLU])
@pytest.mark.parametrize("forward", [without_gradients, lambda self, x: x * self.b(self.a(x.detach()))])
def test_a_port_that_forgets_to_detach_before_a_child(child, forward):
    def build(forward):
        return chain(Net(forward, a=child(), b=child()))

    assert_clean(compare(build(forward), build(forward)))
    report = compare(build(forward), build(lambda self, x: x * self.b(self.a(x))))
    assert found(report, "error") == [("input-grad", "1.1")]
    if forward is without_gradients:
        assert_clean(compare(build(forward), build(lambda self, x: x * self.b(self.a(x)).detach())))


def test_first_is_the_earliest_call_to_return():
    report = compare(
        Net(lambda self, x: self.a(x) * 2, a=nn.ReLU()), Net(lambda self, x: self.a(x) * 3, a=nn.ELU())
    )
    assert (report.first, faulty(report)) == ("a", ["a", ""])


def test_a_huge_element_does_not_hide_the_others():
    x = torch.tensor([1e12, *[1.0] * 9])
    assert compare(apply(lambda x: x * 1), apply(lambda x: x + 0.01), x).first == ""


def test_a_jump_is_excused_only_within_rounding():
    x = torch.cat([torch.tensor([0.5000001]), torch.linspace(1, 1.3, 20)])
    report = compare(apply(torch.round), apply(lambda x: (x - 1e-6).round()), x)
    assert_clean(report)
    assert ("excused", "(model)") in found(report, "note")
    assert compare(apply(torch.round), apply(lambda x: (x - 1e-3).round()), x).first == ""


def test_another_convention_at_ties_is_not_passed_over():
    def step(compare):
        return apply(lambda x: compare(x, 0).float() + x)

    assert compare(step(torch.ge), step(torch.gt), data().relu()).first == ""
    report = compare(apply(torch.round), apply(lambda x: (x + 0.5).floor()), torch.arange(8) + 0.5)
    assert found(report, "error") == [("forward", "(model)")]


def test_a_gradient_that_cancels_to_noise_is_no_fault():
    def build(product):
        return nn.Sequential(Net(product, w=nn.Parameter(torch.ones(6))), nn.BatchNorm1d(6))

    report = compare(
        build(lambda self, x: x + self.w),
        build(lambda self, x: x + (self.w.expand(50, 6) * 3) / 3),
        data(50, 6),
    )
    assert_clean(report)
    assert ("excused", "0") in found(report, "note")


@pytest.mark.parametrize(
    ("dtype", "harmless", "harmful"),
    [
        (torch.float64, 1e-11, 1e-7),
        (torch.float32, 3e-7, 1e-3),
        (torch.float16, 1e-3, 0.05),
        (torch.bfloat16, 8e-3, 0.3),
    ],
)
def test_tolerances_suit_the_dtype(dtype, harmless, harmful, tmp_path):
    gs.record(apply(lambda x: x * 1), data().to(dtype)).save(tmp_path / "file")
    assert gs.diff(tmp_path / "file", apply(lambda x: x * (1 + harmless))).ok
    assert not gs.diff(tmp_path / "file", apply(lambda x: x * (1 + harmful))).ok


def test_nan_must_be_in_the_same_places():
    assert_clean(compare(apply(torch.sqrt), apply(lambda x: x**0.5)))
    assert not compare(apply(torch.sqrt), apply(lambda x: x.abs().sqrt())).ok


def test_the_port_takes_the_references_mode_and_gets_its_own_state_back():
    reference = chain(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout().eval()))
    port = copy.deepcopy(reference).eval()
    port[1][1][1].train()
    nn.init.zeros_(port[0].weight)
    before = copy.deepcopy(port.state_dict())
    assert_clean(compare(reference, port))
    torch.testing.assert_close(port.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in port[1][1]] == [False, True]
    assert all(parameter.grad is None for parameter in port.parameters())


def test_an_unmatched_layer_is_tested_as_part_of_its_parent():
    def inline(activation):
        return Net(
            lambda self, x: activation(x @ self.w.T + self.b),
            w=nn.Parameter(torch.zeros(2, 6)),
            b=nn.Parameter(torch.zeros(2)),
        )

    reference, names = nn.Sequential(nn.Linear(6, 2), nn.Tanh()), {"0.weight": "w", "0.bias": "b"}
    report = compare(reference, inline(torch.tanh), names=names)
    assert (report.ok, report.skipped, report.layers[0].parameter_grad < 1e-5) == (True, ["0", "1"], True)
    assert compare(reference, inline(torch.sigmoid), names=names).first == ""
    report = compare(reference, inline(torch.tanh))
    unmatched = [where for code, where in found(report, "error") if code == "unmatched-weight"]
    assert (unmatched, report.ok) == (["0.weight", "0.bias", "w", "b"], False)


def test_names_map_whole_subtrees_and_wrappers():
    reference = Net(lambda self, x: self.module(x), module=mlp())
    assert_clean(compare(reference, Net(lambda self, x: self.net(x), net=mlp()), names={"module": "net"}))
    assert_clean(compare(reference, mlp(), names={"module": ""}))
    for names, message in (
        ({"modul": ""}, "Did you mean `module`"),
        ({"module": "q"}, "port has no"),
        ([], "must map"),
    ):
        with pytest.raises(gs.GradsmithError, match=message):
            compare(reference, mlp(), names=names)


def test_a_buffer_is_resized_and_another_shape_is_named():
    def build(size):
        model = Net(lambda self, x: x * self.table.sum())
        model.register_buffer("table", torch.rand(size))
        return model

    port = build(0)
    report = compare(build(64), port)
    assert (report.ok, found(report, "note"), port.table.shape) == (True, [("resized", "table")], (0,))
    assert ("weight-shape", "table") in found(compare(build(64), build(32)), "error")


def test_tied_weights_and_shared_modules():
    def build(tied):
        act = nn.PReLU()
        model = nn.Sequential(
            nn.Embedding(6, 4), act, act if tied else nn.PReLU(), nn.Linear(4, 6, bias=False)
        )
        if tied:
            model[3].weight = model[0].weight
        return model

    tokens = torch.tensor([0, 2, 2, 5])
    assert_clean(compare(build(True), build(True), tokens))
    report = compare(build(True), build(False), tokens)
    assert (report.ok, {code for code, _ in found(report, "warning")}) == (True, {"tied-weight"})
    assert ("tied-weight", "3.weight") in found(compare(build(False), build(True), tokens), "error")


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


@pytest.mark.parametrize("kind", [Pair, collections.namedtuple("Pair", "low high")])
def test_containers_and_keywords_survive_the_file_and_may_differ_in_the_port(kind, tmp_path):
    reference = Net(
        lambda self, x, limit: self.join(pair=self.split(x), limit=limit),
        split=apply(lambda x: kind(x.sin(), x.cos())),
        join=apply(lambda pair, limit: {"y": (pair.low - pair.high).clamp(max=limit)}),
    )
    gs.record(reference, data(), kwargs={"limit": float("inf")}).save(tmp_path / "file")
    assert_clean(gs.diff(tmp_path / "file", reference))

    class Join(nn.Module):
        def forward(self, both, most):
            return (both[0] - both[1]).clamp(max=most)

    port = Net(
        lambda self, x, limit: self.join(list(self.split(x)), limit),
        split=apply(lambda x: (x.sin(), x.cos())),
        join=Join(),
    )
    assert_clean(gs.diff(tmp_path / "file", port))


def test_a_call_with_an_opaque_argument_or_hidden_state_is_skipped():
    def build(function):
        return Net(
            lambda self, x: self.a(x, function), a=Net(lambda self, x, f: f(self.b(x)), b=nn.Linear(6, 2))
        )

    report = compare(build(torch.sin), build(torch.cos))
    assert (report.skipped, faulty(report)) == (["a"], [""])
    assert compare(build(torch.sin), build(torch.sin)).ok

    def integrate(self, x):
        self.total = self.total + x
        return self.total * 1

    model = Net(lambda self, x: self.cell(x) * self.cell(x), cell=Net(integrate, total=0))
    report = compare(model, model)
    assert (report.ok, report.skipped) == (True, ["cell"])


def test_a_parent_that_counts_on_an_in_place_child():
    def forward(self, x):
        y = x * 2
        self.act(y)
        return y

    reference = Net(forward, act=nn.ReLU(inplace=True))
    report = compare(reference, Net(lambda self, x: self.act(x * 2), act=nn.ReLU()))
    assert (report.ok, report.skipped) == (True, ["act"])
    assert compare(reference, Net(forward, act=nn.ReLU())).first == ""


def test_a_child_that_is_bypassed_is_reported():
    reference = Net(lambda self, x: self.a(x), a=nn.Linear(6, 2))
    report = compare(reference, Net(lambda self, x: self.a.forward(x), a=nn.Linear(6, 2)))
    assert (report.ok, found(report, "warning")) == (True, [("not-called", "a")])


def test_an_all_zero_gradient_gets_a_note():
    report = compare(chain(apply(torch.round)), chain(apply(torch.round)))
    assert {("zero-grad", "1.1"), ("zero-grad", "0")} <= set(found(report, "note"))


def test_a_refactoring_with_checkpoints_and_built_in_composites():
    def build(call):
        layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
        return Net(lambda self, x: self.rnn(call(self.layer, x))[0], layer=layer, rnn=nn.GRU(6, 3))

    plain = build(lambda layer, x: layer(x))
    saving = build(
        lambda layer, x: checkpoint(lambda x: layer(x * x / x).exp().log(), x, use_reentrant=False)
    )
    assert_clean(compare(plain, saving, data(2, 5, 6)))
    assert_clean(compare(saving, plain, data(2, 5, 6)))
