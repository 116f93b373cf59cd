"""The tables of docs/catalogue.md, run against the real libraries."""

import functools
import importlib
import re
import warnings

import pytest
import torch

import gradsmith as gs
from gradsmith import ops
from tests.processes import ROOT

MODULES = {
    "snnTorch": ["snntorch.surrogate"],
    "SpikingJelly": [
        "spikingjelly.activation_based.surrogate",
        "spikingjelly.activation_based.quantize",
        "spikingjelly.activation_based",
    ],
    "Brevitas": ["torch.nn", "brevitas.function", "brevitas.core.quant"],
    "CompressAI": ["compressai.layers", "compressai.entropy_models", "compressai.ops"],
}


def load(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


def names(peer):
    return {name: value for module in [*map(load, MODULES[peer])] for name, value in vars(module).items()}


def rows(peer):
    section = (ROOT / "docs" / "catalogue.md").read_text().partition(f"### {peer}\n")[2].partition("###")[0]
    found = re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, re.MULTILINE)
    assert len(found) == section.count("\n| `") > 0
    return [(peer, *row) for row in found]


@pytest.mark.parametrize(("peer", "theirs", "ours"), [row for peer in MODULES for row in rows(peer)])
def test_a_row_gives_the_same_values_and_gradients(peer, theirs, ours):
    # Steps of 1/16 land on every edge and tie. Each meets both signs of dy, and a scale below the bound.
    x = (torch.arange(-56, 57) / 16).repeat(4)
    dy = torch.tensor([1, -0.5, 2, -1]).repeat_interleave(113)
    scale = torch.tensor([0.5, 0.5, 0.0625, 0.0625]).repeat_interleave(113)
    inputs = {"x": x.requires_grad_(), "scale": scale.requires_grad_()}
    results = []
    for source, scope in ((theirs, names(peer)), (ours, {"ops": ops})):
        y = eval(source, {**scope, **inputs, "zero": torch.zeros(())})
        results.append((y, *torch.autograd.grad(y, [*inputs.values()], dy, materialize_grads=True)))
    for expected, actual in zip(*results, strict=True):
        # In its far tail, snnTorch's sigmoid overflows.
        usable = expected.isfinite()
        assert usable.float().mean() > 0.95
        torch.testing.assert_close(actual[usable], expected[usable], rtol=1e-5, atol=2e-6)


def gradient(function, x):
    x = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0]


def test_the_differences_that_the_docs_list():
    snn, jelly = load("snntorch.surrogate"), load("spikingjelly.activation_based.surrogate")
    half = torch.ones(1).half()
    assert (snn.atan()(half).dtype, ops.spike_atan(half).dtype) == (torch.float32, torch.float16)
    assert gradient(snn.sigmoid(25), [-5.0]).isnan()
    assert gradient(functools.partial(ops.spike_sigmoid, alpha=25), [-5.0]) == 0
    assert gradient(snn.triangular(), [-3.0, -0.5, 0.5]).tolist() == [1, 1, -1]
    assert gradient(jelly.SuperSpike(alpha=2.0), [1.0]) == 0.5
    infinity = torch.tensor([torch.inf])
    assert load("compressai.ops").quantize_ste(infinity).isnan()
    assert ops.round_ste(infinity) == infinity


def snntorch_neuron(spike):
    neuron = load("snntorch").Leaky(beta=0.9, spike_grad=spike, init_hidden=True)
    return lambda x: torch.stack([neuron(x) for _ in range(5)])


def spikingjelly_neuron(spike):
    neuron = load("spikingjelly.activation_based.neuron").LIFNode(surrogate_function=spike, step_mode="m")
    return lambda x: neuron(x.expand(5, -1))


def brevitas_quantiser(rounding):
    quantiser = load("brevitas.core.quant").IntQuant(False, True, torch.nn.Identity(), rounding)
    return lambda x: quantiser(torch.tensor(0.25), torch.tensor(0.0), torch.tensor(4.0), x)


@pytest.mark.parametrize(
    ("build", "theirs", "ours"),
    [
        (snntorch_neuron, lambda: names("snnTorch")["atan"](), ops.spike_atan),
        (
            spikingjelly_neuron,
            lambda: names("SpikingJelly")["surrogate"].ATan(),
            functools.partial(ops.spike_atan, fire_at_zero=True),
        ),
        (brevitas_quantiser, lambda: names("Brevitas")["round_ste"], ops.round_ste),
    ],
)
def test_an_op_drops_in_where_a_library_takes_a_callable(build, theirs, ours):
    x = torch.linspace(-1, 3, 41, requires_grad=True)
    expected, actual = (build(function)(x) for function in (theirs(), ours))
    assert expected.std() > 0
    assert torch.equal(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


def test_checkpoints_of_a_lower_bound_are_interchangeable():
    theirs, ours = (
        load("compressai.ops").LowerBound(0.5),
        gs.torch.Layer(ops.lower_bound, bound=gs.Buffer([0.11])),
    )
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert ours(torch.zeros(1)) == 0.5


def test_the_spiking_example_learns(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    load("spiking_digits").main()
    assert float(re.search(r"digits: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95
