"""Every fault of the corpus is found, and no sound op is blamed."""

import pytest
import torch

import gradsmith as gs
from gradsmith.tools.check import phases
from gradsmith.tools.check.findings import CODES
from tests.tools.check.faulty import FAULTY
from tests.tools.check.sound import SOUND


def codes(report, *severities):
    return {finding.code for finding in report.findings if finding.severity in severities}


def test_every_code_has_two_faulty_ops():
    assert {code for code, cases in FAULTY.items() if len(cases) >= 2} == set(CODES)


@pytest.mark.parametrize(("code", "name"), [(code, name) for code, cases in FAULTY.items() for name in cases])
def test_a_fault_is_found_and_no_other_error(code, name, monkeypatch):
    if code == "incomplete":
        monkeypatch.setattr(phases, "ALLOWED", 0.5)
    subject, examples, options = FAULTY[code][name]
    report = gs.check(subject, *examples, **options, ignore=() if code == "unsupported" else ["unsupported"])
    assert code in codes(report, CODES[code])
    # Another value mostly has another gradient.
    assert codes(report, "error") <= {code, "grad-mismatch" if code == "value-mismatch" else code}
    assert report.ok == (CODES[code] != "error")


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_op_gets_no_error_or_warning(name):
    subject, examples, options = SOUND[name]
    report = gs.check(subject, *examples, **options, ignore=["unsupported"])
    report.assert_ok(strict=True)
    assert sum(one["compared"] or 0 for one in report._data()["inputs"]) > 0


@pytest.mark.parametrize("name", gs.ops.__all__)
def test_the_catalogue_has_no_error_or_warning(name):
    report = gs.check(getattr(gs.ops, name))
    assert not codes(report, "error", "warning")


@pytest.mark.parametrize("name", ["lsq", "lower_bound", "stochastic_round", "snake", "gaussian_likelihood"])
def test_a_catalogue_op_on_torch_tensors_agrees_with_itself_on_numpy(name):
    op = getattr(gs.ops, name)
    x = torch.linspace(-2, 2, 12).reshape(3, 4)
    others = [torch.tensor([0.3, 0.5, 0.7, 1.1])] * (len(op._definition.signature.inputs) - 1)
    kwargs = {"qmin": -4, "qmax": 3, "grad_scale": 0.1} if name == "lsq" else {}
    gs.check(op, x, *others, kwargs=kwargs, against=op).assert_ok(strict=True)
