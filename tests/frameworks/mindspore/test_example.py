import importlib

from tests.conformance.backends.mindspore import only
from tests.processes import ROOT
from tests.test_examples import accuracy


def test_the_binary_net_learns_as_well_as_in_pytorch(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with only("kernels"):
        importlib.import_module("binary_digits_mindspore").main()
    assert accuracy(capsys.readouterr().out) >= 97
