"""`gs.lift` on the peers."""

import linecache
import re
import warnings

import pytest
import torch

import gradsmith as gs
from tests.peers.functions import FUNCTIONS, X

# The cause, and a part of the line that the error points to.
REFUSED = {
    "snntorch.LeakySpikeOperator": ("`grad-count`", "return grad"),
    "snntorch.StateQuant": ("`index`", "levels[idx_match]"),
    "snntorch.SpikeTime.FirstSpike": ("`transpose`", ".transpose(0, -1)"),
    "snntorch.SpikeTime.MultiSpike": ("`transpose`", ".transpose(0, -1)"),
    "spikingjelly.DSRIFNode.DSRIFFunction": ("`select`(?s:.*)`@gs.scan`", "inp[t]"),
    "spikingjelly.DSRLIFNode.DSRLIFFunction": ("`select`(?s:.*)`@gs.scan`", "inp[0]"),
}
LIFTED = [name for name in FUNCTIONS if name not in REFUSED]


@pytest.mark.parametrize("name", LIFTED)
def test_a_function_lifts_and_verifies(name):
    function, examples = FUNCTIONS[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        op = gs.lift(function, *examples)
    assert op.__name__ == name.rpartition(".")[2]
    assert len(caught) == ("Inplace" in name)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_with_a_reason(name):
    function, examples = FUNCTIONS[name]
    cause, code = REFUSED[name]
    with pytest.raises(gs.GradsmithError, match=cause) as caught:
        gs.lift(function, *examples)
    file, line = re.search(r"\((\S+\.py):(\d+)\)", str(caught.value)).groups()
    assert code in linecache.getline(file, int(line))


@pytest.mark.parametrize(
    ("name", "scalars"),
    [
        ("snntorch.ATan", (3.0,)),
        ("spikingjelly.dSpike", (2.5,)),
        ("spikingjelly._SurrogateSpike", (2.0, 5)),
        ("spikingjelly.MultiLevelSpikeCountATGF", (4, 0.0, 2.0)),
        ("compressai.QReLU", (2, 3)),
    ],
)
def test_other_scalars_give_what_the_original_does(name, scalars):
    function, examples = FUNCTIONS[name]
    x = torch.linspace(-5, 5, 41, requires_grad=True)
    results = gs.lift(function, *examples)(x, *scalars), function.apply(x, *scalars)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x.detach().cos()) for y in results))


def test_an_int_that_cannot_be_traced_is_fixed():
    op = gs.lift(FUNCTIONS["spikingjelly.KBitQuantizeATGF"][0], X, 2)
    assert op(0.4, 2) == pytest.approx(1 / 3)


def test_a_likelihood_with_a_bound_on_its_scale():
    from compressai.entropy_models import GaussianConditional

    model, scales = GaussianConditional(None), torch.tensor([0.05, 0.1, 0.5, 2], requires_grad=True)
    op = gs.lift(model._likelihood, X, X.abs())
    state = {"lower_bound_scale_bound": model.lower_bound_scale.bound}
    results = (
        op(X, scales, scale_bound=0, likelihood_lower_bound_bound=0, **state),
        model._likelihood(X, scales),
    )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, scales, X.flip(0)) for y in results))
