"""`gs.audit` and `gs.watch` on whole models of the peers, and `gs.check` on their surrogate modules."""

import pytest
import torch

import gradsmith as gs
from gradsmith.tools.model import nested
from tests.peers import models
from tests.peers.functions import FUNCTIONS

# The peers warn of their own deprecated calls.
pytestmark = pytest.mark.filterwarnings("ignore")

# A Function that the model uses, a fault for its backward, and the finding that it should get.
PLANTED = {
    "compressai": ("compressai.LowerBoundFunction", lambda ctx, dy: (2 * dy, None), "wrong-grad"),
    "brevitas": ("brevitas.RoundSteFn", lambda ctx, dy: dy.clamp_(-1, 1), "mutates-grad"),
    "snntorch": (
        "snntorch.ATan",
        lambda ctx, dy: (1 / (1 + ctx.saved_tensors[0] ** 2), None),
        "ignores-grad",
    ),
}
# test_check.py shows these without the checker.
FAULTS = {
    "spikingjelly.FakeNumericalGradient": {"nonfinite-grad"},
    "brevitas.InplaceTensorClampSte": {"mutates-input"},
}


def built(name):
    torch.manual_seed(0)
    return models.MODELS[name]()


def codes(report, *severities):
    return {finding.code for finding in report.findings if finding.severity in severities}


def watched(model, x):
    with gs.watch(model) as run:
        results = nested.leaves(model(x), torch.Tensor).values()
        sum((one * torch.randn_like(one)).sum() for one in results).backward()
    return run


@pytest.mark.parametrize("name", models.MODELS)
def test_a_published_model_has_no_error(name):
    report = gs.audit(*built(name))
    report.assert_ok()
    assert report.checked
    assert codes(report, "warning", "note") <= {"surrogate", "unsupported", "dtype-changed"}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, monkeypatch):
    key, backward, code = PLANTED[name]
    monkeypatch.setattr(FUNCTIONS[key][0], "backward", staticmethod(backward))
    report = gs.audit(*built(name))
    (finding, *_) = report.findings
    assert (codes(report, "error"), FUNCTIONS[key][0].__name__ in finding.message) == ({code}, True)


@pytest.mark.parametrize("name", models.MODELS)
def test_a_healthy_model_is_watched_without_a_warning(name):
    watched(*built(name)).assert_ok(strict=True)


def test_a_quantised_layer_alone_has_no_finding():
    assert watched(models.qnn.QuantLinear(4, 4), torch.randn(4, 4)).findings == []


def test_a_layer_that_never_fires_is_named():
    run = watched(models.Spiking(threshold=50.0), built("snntorch")[1])
    assert any(one.code == "zero-grad" and "`lif1` never fires" in one.message for one in run.findings)


@pytest.mark.parametrize("name", models.MODULES)
def test_a_surrogate_module_has_only_its_real_faults(name):
    kind, arguments = models.MODULES[name]
    report = gs.check(kind(*arguments), ignore=["unsupported", "dtype-changed"])
    assert codes(report, "error", "warning") == FAULTS.get(name, set())


def test_a_module_with_a_helper_named_backward_lifts():
    x = torch.linspace(-2, 2, 9)
    (gradient,) = gs.lift(models.surrogate.Sigmoid()).vjp(1.0, x)
    torch.testing.assert_close(gradient, 4 * torch.sigmoid(4 * x) * torch.sigmoid(-4 * x))
