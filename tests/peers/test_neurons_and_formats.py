"""The tables of neurons and of scaled quantisers in docs/catalogue.md, run against the real libraries."""

import re

import pytest
import torch

from gradsmith import ops
from tests.peers.test_catalogue import load
from tests.processes import ROOT

RANDOM = torch.Generator().manual_seed(0)


def rows(title):
    section = (ROOT / "docs" / "catalogue.md").read_text().partition(f"### {title}\n")[2].partition("###")[0]
    found = re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, re.MULTILINE)
    assert len(found) == section.count("\n| `") > 0
    return found


def assert_same_spikes(theirs, ours, x, parameters):
    assert 0.05 < theirs.mean() < 0.95
    assert torch.equal(ours, theirs.double())
    dy = torch.randn(x.shape, generator=RANDOM, dtype=torch.float64)
    gradients = (torch.autograd.grad(y, [x, *parameters], dy.to(y.dtype)) for y in (ours, theirs))
    # snnTorch's spikes are float32, and so are their gradients.
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def currents():
    return (torch.randn(20, 4, 30, generator=RANDOM, dtype=torch.float64) + 0.6).requires_grad_()


@pytest.mark.parametrize(("theirs", "ours"), rows("SpikingJelly's neurons"))
def test_spikingjelly(theirs, ours):
    names, x = load("spikingjelly.activation_based.neuron"), currents()
    node = eval(theirs, vars(names)).double()
    node.step_mode = "m"
    scope = {"ops": ops, "x": x, "w": getattr(node, "w", None), "jelly": {"surrogate": "sigmoid"}}
    assert_same_spikes(node(x), eval(ours, scope), x, list(node.parameters()))


@pytest.mark.parametrize(("theirs", "ours"), rows("snnTorch's neurons"))
def test_snntorch(theirs, ours):
    x = currents()
    values = {
        name: torch.rand(30, generator=RANDOM, dtype=torch.float64) / 2 + 0.3 for name in ("a", "b", "t")
    }
    values = {name: torch.nn.Parameter(value) for name, value in values.items()}
    node = eval(theirs, {**vars(load("snntorch")), **values})
    spikes = torch.stack([node(step)[0] for step in x.unbind()])
    snn = {"fire_at_threshold": False, "detach_reset": True, "late_reset": True}
    used = [value for name, value in values.items() if re.search(rf"\b{name}\b", theirs)]
    assert_same_spikes(spikes, eval(ours, {"ops": ops, "x": x, "snn": snn, **values}), x, used)


def formats():
    mx, nv = (load(f"torchao.prototype.mx_formats.{name}") for name in ("mx_tensor", "nvfp4_tensor"))
    return {"torch": torch, **vars(mx), **vars(nv), **vars(load("transformers.integrations.bitnet"))}


@pytest.mark.parametrize(("theirs", "ours"), rows("torchao and transformers"))
def test_a_quantiser_gives_equal_values(theirs, ours):
    x = torch.randn(64, 256, generator=RANDOM) * torch.logspace(-3, 3, 64)[:, None]
    x[0, :64] = 0
    with torch.compiler.set_stance("force_eager"):
        expected = eval(theirs, {**formats(), "x": x})
    actual = eval(ours, {"ops": ops, "x": x})
    # BitNet's scales differ in the last bit, as the docs say.
    torch.testing.assert_close(actual, expected, rtol=3e-7 if "Quant.apply" in theirs else 0, atol=0)


def test_focal_loss_is_torchvisions():
    logits = torch.linspace(-12, 12, 50, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([0, 1, 0.3, 1, 0], dtype=torch.float64).repeat(10)
    for options in ({}, {"alpha": -1.0, "gamma": 1.5}):
        losses = [
            f(logits, targets, **options)
            for f in (ops.focal_loss, load("torchvision.ops").sigmoid_focal_loss)
        ]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in losses))
