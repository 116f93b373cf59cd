"""`gs.audit`, on torch and MindSpore models."""

import copy
import json

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.tools.check import faulty, sound
from tests.tools.check import test_mindspore as cells
from tests.tools.check.corpus import function, neuron, neuron_with_a_rule, randn
from tests.tools.watch.models import Net, apply

X = randn(40, 30)


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(30, 50), *middle, nn.Linear(50, 2))


def faults(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def test_a_finding_names_the_class_its_line_and_the_modules_that_use_it(tmp_path):
    wrong = [apply(faulty.TutorialSign.apply) for _ in range(2)]
    report = gs.audit(around(wrong[0], sound.Bounded(), nn.Sequential(wrong[1])), X)
    assert (report.checked, faults(report)) == (["TutorialSign", "LowerBound"], ["mutates-grad"])
    finding = report.findings[0]
    assert "faulty.py:" in finding.where
    assert finding.message.startswith("`TutorialSign`, used by `1`, `3.0`: ")
    assert "dy[x > 1] = 0" in finding.message
    report.save(tmp_path / "audit.json")
    assert json.loads((tmp_path / "audit.json").read_text())["checked"] == report.checked
    assert report._repr_html_().count("<svg") == 4
    assert gs.audit(around(wrong[0]), X, ignore=["mutates-grad"]).ok


def test_the_model_runs_once_and_stays_as_it_was():
    calls = []
    model = around(nn.BatchNorm1d(50), nn.Dropout(), sound.Neuron(), apply(lambda x: calls.append(x) or x))
    state, x, generator = copy.deepcopy(model.state_dict()), X.clone(), torch.get_rng_state()
    report = gs.audit(nn.Sequential(nn.ReLU(inplace=True), model), x)
    assert (report.checked, faults(report), len(calls)) == (["Spike"], [], 1)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model[3].potential, model[3].calls) == (0.0, [])
    assert all(one.grad is None for one in model.parameters())
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        (faulty.CallsForward, "bypassed-rule"),
        (faulty.HasABackwardMethod, "bypassed-rule"),
        (faulty.MakesAParameter, "late-parameter"),
        (faulty.CallsTheClass, "missing-apply"),
        (lambda: apply(lambda x: faulty.Legacy()(x)), "missing-apply"),
        (lambda: apply(faulty.Legacy.apply), "crash"),
    ],
)
def test_a_fault_in_how_the_model_calls(layer, code):
    for model in (layer(), around(layer())):
        assert faults(gs.audit(model, X))[0] == code


def test_each_option_and_the_real_needs_are_checked():
    def rule(dy, x, weight, mode):
        return dy * weight * (2 if mode == "fast" else 1), dy, None

    product = function(lambda x, weight, mode: x * weight, rule)
    assert gs.audit(apply(lambda x: product.apply(x, X, "exact")), X).ok
    both = apply(lambda x, *, mode: product.apply(product.apply(x, X, "exact"), X, mode))
    assert faults(gs.audit(both, X, kwargs={"mode": "fast"})) == ["wrong-grad"]


def test_only_a_weight_may_be_clipped_in_place():
    def layer(op):
        return Net(lambda self, x: x * op.apply(self.weight), weight=nn.Parameter(2 * randn(30)))

    model = layer(faulty.ClampsItsInput)
    assert (faults(gs.audit(model, X)), model.weight.abs().max() > 1) == ([], True)
    assert faults(gs.audit(apply(faulty.ClampsItsInput.apply), X)) == ["mutates-input"]
    destroys = function(lambda x: x.sign_().clone(), lambda dy, x: dy)
    assert "mutates-input" in faults(gs.audit(layer(destroys), X))


def test_a_rule_that_holds_the_real_size_is_no_error():
    mean = function(lambda x: x.mean(1), lambda dy, x: dy[:, None].expand_as(x) / 50)
    report = gs.audit(nn.Sequential(nn.Linear(30, 50), apply(mean.apply)), X)
    assert (report.checked, faults(report)) == (["Made"], [])


def test_a_users_own_op_and_a_custom_operator_are_checked():
    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_autograd(lambda ctx, dy: 3 * dy)
    wrong = gs.op(lambda x: x * x).with_grad(lambda dy, x: dy * x)
    report = gs.audit(around(apply(doubled), gs.torch.Layer(wrong)), X)
    assert (len(report.checked), faults(report)) == (2, ["wrong-grad"] * 2)


def test_the_rule_of_a_scan_is_checked():
    summed = gs.scan(lambda x, total=gs.State(0.0): (total + x, total + x))
    summed.grad(lambda dy, x, total: (dy[0] + dy[1], dy[0]))
    assert faults(gs.audit(gs.torch.Layer(summed), X)) == ["wrong-grad"]


def test_a_rule_that_is_nested_in_another_op_is_checked():
    layers = gs.op(lambda x: 2 * faulty.WRONG_TANH(x)), neuron(faulty.BACKWARDS_SPIKE)
    report = gs.audit(around(*map(gs.torch.Layer, layers)), X)
    assert faults(report) == ["wrong-grad", "opposes-value"]
    assert ["used by `1`" in one.message for one in report.findings[:2]] == [True, False]


def test_a_spike_does_not_hide_a_wrong_rule_for_the_state():
    for decay, expected in ((0.9, []), (0.5, ["wrong-grad"])):
        report = gs.audit(gs.torch.Layer(neuron_with_a_rule(decay)), X)
        assert (faults(report), str(report).count("note surrogate")) == (expected, 1)


def test_an_operator_of_torch_ops_is_checked():
    with torch.library._scoped_library("audited", "DEF") as library:
        library.define("doubled(Tensor x) -> Tensor")
        library.impl("doubled", lambda x: 2 * x, "CPU")
        torch.library.register_autograd("audited::doubled", lambda ctx, dy: 3 * dy, lib=library)
        report = gs.audit(around(apply(torch.ops.audited.doubled)), X)
    assert (report.checked, faults(report)) == (["doubled.default"], ["wrong-grad"])
    assert "3 * dy" in report.findings[0].message


@pytest.mark.parametrize(
    ("op", "code"),
    [
        (faulty.FORGETS_ITS_WEIGHT, "wrong-grad"),
        (function(torch.mul, lambda dy, x, weight: (dy * weight, None)), "zero-grad"),
    ],
)
def test_the_rule_for_a_new_weight_is_judged(op, code):
    model = Net(lambda self, x: op.apply(x, self.weight), weight=nn.Parameter(torch.ones(30)))
    assert faults(gs.audit(model, X)) == [code]


def test_a_fault_that_the_sample_is_too_small_for_is_found():
    softmax = function(lambda x: x.softmax(-1), faulty.softmax_with_a_bad_corner)
    (finding,) = gs.audit(apply(softmax.apply), randn(40, 64)).findings
    assert (finding.code, "`x[39, 63]`" in finding.message) == ("wrong-grad", True)


@pytest.mark.parametrize("how", ["passed", "accumulated"])
def test_a_checkpoint_of_the_users_own_is_sound(how):
    model = sound.Recomputed(how)
    report = gs.audit(model, randn(3, 4))
    assert (report.checked, faults(report)) == (["Recompute"], [])
    assert all(one.grad is None for one in model.parameters())


def test_an_op_under_vmap_is_listed_as_not_checked():
    nests = gs.op(lambda x: 2 * faulty.WRONG_TANH(x))
    report = gs.audit(around(apply(torch.vmap(lambda x: nests(sound.Spike.apply(x, 2.0))))), X)
    assert [(one.code, one.where) for one in report.findings] == [
        ("incomplete", "Spike"),
        ("incomplete", "<lambda>"),
    ]


def test_a_model_with_no_custom_op_gets_a_note():
    inner = Net(lambda self, x: checkpoint(self.a, x, use_reentrant=True), a=sound.HooksItsBackward())
    model = around(inner, gs.torch.Layer(gs.ops.sign_ste), nn.LazyLinear(50))
    report = gs.audit(model, X)
    (finding,) = report.findings
    assert (report.checked, finding.severity, "no custom op" in finding.message) == ([], "note", True)
    assert model[3].has_uninitialized_params()


def test_an_op_that_only_prepares_the_data_needs_no_backward():
    class Encode(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sign()

    assert gs.audit(apply(lambda x: Encode.apply(torch.from_numpy(x.numpy()))), X).ok


def test_mindspore_cells():
    parts = [ms.nn.Dense(30, 50), cells.Bounded(), cells.Overwrites(), cells.SkipsItsRule()]
    model = ms.nn.SequentialCell([*parts, ms.nn.BatchNorm1d(50)]).set_train()
    before = [one.asnumpy().copy() for one in model.get_parameters()]
    report = gs.audit(model, ms.Tensor(X.numpy()))
    assert (report.checked, faults(report)) == (
        ["LowerBound", "Overwrites"],
        ["bypassed-rule", "mutates-grad"],
    )
    assert "`Overwrites`, used by `2`" in report.findings[1].message
    np.testing.assert_equal([one.asnumpy() for one in model.get_parameters()], before)


def test_a_cell_with_a_rule_that_is_never_called_is_named():
    model = cells.CallsTheStaticMethod()
    model.spare = cells.Product()
    report = gs.audit(model, ms.Tensor([1.0]))
    assert [(one.code, one.where) for one in report.findings[1:]] == [("incomplete", "spare")]
    assert faults(report) == ["bypassed-rule"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gs.audit(sound.Sign, X), "needs a torch Module or a MindSpore Cell"),
        (lambda: gs.audit(around(), X.T), "fails on these arguments: RuntimeError"),
        (lambda: gs.audit(around(), X, kwargs=[1]), "`kwargs` is a `list`"),
        (lambda: gs.audit(around(), X, ignore=["crush"]), "Did you mean `crash`"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(gs.GradsmithError, match=words):
        call()
