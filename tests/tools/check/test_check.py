"""What a report says, what checking leaves alone, and bad input."""

import copy
import json
import random
import re
import sys
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.tools import progress
from gradsmith.tools.check import phases
from tests.tools.check import faulty, sound
from tests.tools.check.corpus import function, randn, step

X = randn(3, 4)


def quick(subject, *examples, **options):
    return gs.check(subject, *examples, ignore=["unsupported"], **options)


@pytest.mark.parametrize(
    ("code", "name", "line", "words"),
    [
        ("mutates-grad", "masked", "dy[x > 1] = 0", r"overwrites dy: at x = 2, \S+ becomes 0"),
        ("mutates-grad", "alias", "dx *= scratch", "overwrites dy"),
        ("mutates-input", "forward", "return x.clamp_(-1, 1).round()", "`x`: at x = 2, 2 becomes 1"),
        ("missing-apply", "class", "return sound.Sign(x)", "makes an instance"),
        ("bypassed-rule", "forward", "return Round.forward(None, x) + x", "called directly"),
        ("grad-count", "too few", "return ctx.slope * dy", "expected 2, got 1"),
        ("crash", "backward", "return 2 * x.clone() * dy", "Backward fails .* AttributeError"),
        ("crash", "legacy", "return x.clamp(min=self.bound)", "is a legacy Function"),
        ("crash", "frozen", "return dy * y, second", "when `y` needs no gradient"),
        ("shared-state", "mask", "return dy * KeepsItsMaskOnTheClass.mask", "A second forward spoils"),
        ("late-parameter", "new", "self.scale = nn.Parameter(torch.tensor(2.0))", "`scale`: Forward makes"),
        ("leaks-memory", "attribute", "ctx.result = x.exp()", "`ctx.result` holds the result"),
        (
            "wrong-second-order",
            "intermediate",
            "return dy * ctx.saved_tensors[0]",
            "at x = 1 .* is 0, .* give 6",
        ),
    ],
)
def test_a_finding_has_the_line_the_input_and_a_fix(code, name, line, words):
    subject, examples, options = faulty.FAULTY[code][name]
    (finding,) = (one for one in quick(subject, *examples, **options).findings if one.code == code)
    file, number = finding.where.rsplit(":", 1)
    with open(file, encoding="utf-8") as source:
        assert source.readlines()[int(number) - 1].strip() == line
    assert re.search(words, finding.message)
    assert finding.fix


def test_a_wrong_gradient_shows_the_simplest_input_with_both_values():
    (finding,) = quick(function(torch.square, lambda dy, x: dy * x), X).findings
    assert "At x = 1 and dy = 1, the gradient of `x` is 1, and finite differences give 2." in finding.message


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("value-mismatch", "zero", "only at edges. At x = 0, it is 0, and should be 1."),
        ("value-mismatch", "ties", "only at edges. At x = 0.5, it is 1, and should be 0."),
        ("grad-mismatch", "window", "only at edges. At x = 1 and dy = 1, it is 0, and should be 1."),
        ("grad-mismatch", "odd edge", "only at edges. At x = 0.737 and dy = 1, it is 0, and should be 1."),
        ("grad-mismatch", "sign of dy", "that of `lower_bound`. At "),
    ],
)
def test_a_mismatch_says_whether_only_edges_differ(code, name, words):
    subject, examples, options = faulty.FAULTY[code][name]
    assert words in quick(subject, *examples, **options).findings[0].message


def test_nan_gives_only_a_note_with_no_values():
    def refuses_nan(x):
        assert not x.isnan().any()
        return 2 * x

    keeps_nan = function(lambda x: torch.where(x.isnan(), x, step(x)), lambda dy, x: dy * (x.abs() <= 1))
    for report in (gs.check(refuses_nan), gs.check(keeps_nan, X, against=gs.ops.sign_ste)):
        (finding,) = (one for one in report.findings if "a NaN" in one.message)
        assert report.ok
        assert finding.severity == "note"
        assert not re.search(r"\d", finding.message.splitlines()[0])


def test_an_op_that_works_under_vmap_and_compile_gets_no_note():
    report = gs.check(sound.Spike, kwargs={"mode": "atan"})
    assert [finding.code for finding in report.findings] == ["surrogate"]
    assert not gs.check(nn.PReLU(4)).findings


def test_noise_that_no_seed_controls_is_no_error_and_no_silent_pass():
    generator = torch.Generator().manual_seed(0)
    assert quick(lambda x: x * (torch.rand(x.shape, generator=generator) > 0.02), X).ok
    report = gs.check(lambda x: x + torch.rand(x.shape, generator=generator), X)
    assert report.ok
    assert "no gradient was judged" in str(report)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (torch.neg, "reverses dy"),
        (lambda dy: 0.25 * dy, "multiplies dy by 0.25."),
        (lambda dy: dy.clamp(-1, 1), "clips dy to between -1 and 1"),
    ],
)
def test_the_rule_of_an_identity_is_described(rule, words):
    (finding,) = quick(function(torch.clone, lambda dy, x: rule(dy)), X).findings
    assert (finding.code, words in finding.message) == ("surrogate", True)


@pytest.mark.parametrize(
    ("subject", "examples", "words"),
    [
        (function(torch.mm, lambda dy, a, b: (dy @ b.T, a.T @ dy)), (X, X.T), "under `torch.autocast`"),
        (function(lambda x: x, lambda dy, x: dy), (X,), "is a view, is modified in place"),
        (lambda x: x.view(-1), (X,), "when its inputs are not contiguous"),
    ],
)
def test_a_use_that_fails_openly_is_a_note(subject, examples, words):
    (finding,) = (one for one in gs.check(subject, *examples).findings if words in one.message)
    assert (finding.code, finding.severity) == ("unsupported", "note")


def test_a_tensor_that_cannot_be_read_is_not_the_users_fault():
    (finding,) = gs.check(lambda x: x.to("meta"), X).findings
    assert (finding.severity, finding.where) == ("note", "<lambda>")


def test_a_subject_that_stops_working_gets_a_note():
    calls = iter(range(40))
    note = quick(lambda x: [next(calls), x.softmax(0)], X).findings[-1]
    assert (note.code, "began to fail" in note.message) == ("incomplete", True)


def test_a_layer_that_a_subject_makes_does_not_stay():
    model = faulty.MakesALayer()
    quick(model, X)
    assert not list(model.children())


def test_a_large_model_is_stopped_and_says_so_and_the_ops_inside_it_come_first(monkeypatch, capsys):
    class Wrong(nn.Module):
        def forward(self, x):
            time.sleep(0.05)
            return faulty.TutorialSign.apply(x)

    monkeypatch.setattr(phases, "ALLOWED", 3.0)
    monkeypatch.setattr(progress, "PATIENCE", 0.0)
    error, *_, note = quick(nn.Sequential(nn.Linear(4, 5000), Wrong()), X).findings
    assert (error.code, "faulty.py" in error.where) == ("mutates-grad", True)
    assert (note.code, "Time ran out" in note.message, "gs.audit" in note.fix) == ("incomplete", True, True)
    assert "gs.check of Sequential: " in capsys.readouterr().err


def test_no_line_of_the_framework_is_named():
    findings = gs.check(nn.Sequential(nn.Hardshrink(1e30)), X, ignore=["unsupported"]).findings
    assert [(one.code, one.where) for one in findings] == [("zero-grad", "Sequential")]


def test_the_page_plots_the_rule_and_marks_where_it_fails():
    report = quick(function(torch.square, lambda dy, x: dy * torch.where(x > 1, x, 2 * x)), X)
    (picture,) = report._pictures
    xs = picture.xs
    np.testing.assert_allclose([picture.values, picture.slopes], [xs**2, 2 * xs], atol=1e-5)
    np.testing.assert_allclose(picture.rule, np.where(xs > 1 + 1e-9, xs, 2 * xs), atol=1e-5)
    assert np.array_equal(picture.bad_rule, xs > 1 + 1e-9)
    assert report._repr_html_().count('<circle class="bad"') == picture.bad_rule.sum()
    for subject in (sound.Sign, sound.Softmax):
        page = quick(subject)._repr_html_()
        assert ("finite differences</span>" in page, '<circle class="bad"' in page) == (True, False)


def test_ignore_drops_an_intended_finding():
    guided = function(torch.relu, lambda dy, x: dy.relu() * (x > 0))
    assert not quick(guided, X).ok
    assert not gs.check(guided, X, ignore=["wrong-grad", "unsupported"]).findings


def test_everything_is_left_as_it_was_and_the_report_is_the_same_each_time(capsys):
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Dropout(0.2), sound.Neuron(), nn.ReLU(True))
    x = randn(5, 4).requires_grad_()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    generators = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    filters = list(warnings.filters)

    def chatty(x):
        print("called")
        return model(x) + random.random() + np.random.random()

    first = quick(chatty, x)

    assert first.ok
    assert capsys.readouterr().out == ""
    assert random.getstate() == generators[0]
    assert np.array_equal(np.random.get_state()[1], generators[1])
    assert torch.equal(torch.get_rng_state(), generators[2])
    assert (warnings.filters, sys.getprofile()) == (filters, None)
    assert not torch.are_deterministic_algorithms_enabled()
    assert all(
        new is old and new.grad is None for new, old in zip(model.parameters(), parameters, strict=True)
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.training, model[3].potential, model[3].calls) == (True, 0.0, [])
    assert x.grad is None
    assert torch.equal(x, randn(5, 4))
    torch.rand(1)
    with torch.inference_mode():
        assert quick(chatty, x)._json() == first._json()


def test_an_example_survives_a_subject_that_overwrites_it():
    x = X.clone()
    assert not quick(faulty.ClampsItsInput, x).ok
    assert torch.equal(x, X)


def test_a_report_prints_and_saves_what_was_compared(tmp_path):
    report = quick(sound.Dropout)
    assert re.search(r"torch, made-up examples.*\n.*\n.*\nx +float32 \(3, 4\) +10\d\d\np +0.25", str(report))
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["ok"], saved["inputs"][0]["name"], saved["arguments"]) == (True, "x", {"p": "0.25"})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gs.check(X), "got a `Tensor` as its subject"),
        (lambda: gs.check(sound.Sign, against="sign"), "got a `str` as `against`"),
        (lambda: gs.check(sound.Sign, ignore=["wrong_grad"]), "Did you mean `wrong-grad`"),
        (lambda: gs.check(sound.Sign, kwargs=[1]), "`kwargs` is a `list`"),
        (lambda: gs.check(sound.Sign, X, X), r"do not fit `Sign\(x\)`"),
        (lambda: gs.check(sound.LowerBound, X), "missing a required argument: 'bound'"),
        (lambda: gs.check(sound.Sign, 0.5), "no float tensor"),
        (lambda: gs.check(sound.Sign, X.cfloat()), "complex"),
        (lambda: gs.check(sound.Sign, X.to("meta")), "no values that can be read"),
        (lambda: gs.check(nn.Linear), r"`Linear\(\)` cannot be built"),
        (lambda: gs.check(nn.LazyLinear(2), X), "has no values yet"),
        (lambda: gs.check(lambda x: x.view(7, 11)), "No examples could be made up"),
        (
            lambda: gs.check(sound.Sign, against=sound.LowerBound),
            "`against` fails on the arguments of `Sign`",
        ),
    ],
)
def test_bad_input_names_the_cause_and_the_fix(call, words):
    with pytest.raises(gs.GradsmithError, match=words) as caught:
        call()
    assert len(str(caught.value).splitlines()) == 2


def test_several_results_scans_and_reductions():
    pair = gs.op(lambda x: (x * x, gs.sin(x)))
    summed = gs.scan(lambda x, total=gs.State(0.0): (gs.tanh(total + x), total + x))
    for op in (pair, summed, gs.op(lambda x: x - gs.mean(x))):
        for examples in ((), (X,)):
            report = quick(op, *examples)
            assert (report.findings, report._data()["inputs"][0]["compared"] > 0) == ([], True)
    wrong = pair.with_grad(lambda dy, x: dy[0] * 2 * x + dy[1])
    assert [finding.code for finding in quick(wrong).findings] == ["wrong-grad"]
