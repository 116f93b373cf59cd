"""The PyTorch examples that train. Each framework's own tests run its example."""

import importlib
import re

import pytest

from tests.conformance.backends.torch import only
from tests.processes import ROOT


@pytest.fixture
def printed_by(capsys, monkeypatch):
    def run(name):
        monkeypatch.syspath_prepend(ROOT / "examples")
        with only("kernels"):
            importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


def accuracy(text):
    return float(re.search(r"held-out digits: ([\d.]+)%", text)[1])


def test_the_demo_learns_and_saves_less(printed_by):
    text = printed_by("binary_digits")
    assert accuracy(text) >= 97
    ours, theirs = (int(size.replace(",", "")) for size in re.findall(r" ms +([\d,]+)", text))
    assert ours < 0.7 * theirs


def test_the_four_bit_net_learns_its_step_sizes(printed_by):
    text = printed_by("quantised_digits")
    assert accuracy(text) >= 97
    low, high = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", text).groups())
    assert high - low > 0.01


def test_the_spiking_net_learns_its_decays_and_thresholds(printed_by):
    text = printed_by("adaptive_neuron")
    assert accuracy(text) >= 95
    ranges = re.findall(r"from ([\d.]+) to ([\d.]+)\.", text)
    assert [float(high) - float(low) > 0.02 for low, high in ranges] == [True, True]
    assert text.count("A training step with") == 2
