"""`gs.check` on the peers. Each error that it reports is shown here without it."""

import pytest
import torch

import gradsmith as gs
from tests.peers.functions import FUNCTIONS

ERRORS = {
    "snntorch.Sigmoid": {"nonfinite-grad"},
    "snntorch.LeakySpikeOperator": {"grad-count"},
    "spikingjelly.fake_numerical_gradient": {"nonfinite-grad"},
    "brevitas.InplaceTensorClampSteFn": {"mutates-input"},
}


def gradient(name, x, *others):
    x = torch.tensor(x, requires_grad=True)
    FUNCTIONS[name][0].apply(x, *others).sum().backward()
    return x.grad


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_only_errors_are_the_real_ones(name):
    function, examples = FUNCTIONS[name]
    findings = gs.check(function, *examples, ignore=["unsupported"]).findings
    assert {finding.code for finding in findings if finding.severity == "error"} == ERRORS.get(name, set())
    assert not {finding.code for finding in findings} & {"opposes-value", "nonfinite-value"}


def test_the_sigmoid_surrogate_overflows_at_its_default_slope():
    assert gradient("snntorch.Sigmoid", [-4.0], 25).isnan().all()


def test_the_leaky_spike_operator_cannot_run_backward():
    with pytest.raises(RuntimeError, match="incorrect number of gradients"):
        gradient("snntorch.LeakySpikeOperator", [1.0], 0.1)


def test_the_fake_numerical_gradient_is_infinite_at_minus_zero():
    assert gradient("spikingjelly.fake_numerical_gradient", [-0.0], 0.3).isinf().all()


def test_the_clamp_in_place_does_not_tell_autograd():
    x = torch.tensor([2.0], requires_grad=True) * 1
    history = x.grad_fn
    FUNCTIONS["brevitas.InplaceTensorClampSteFn"][0].apply(x, torch.tensor(-1.0), torch.tensor(1.0))
    assert x.item() == 1
    assert x.grad_fn is history
