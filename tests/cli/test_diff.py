import json
import sys

import pytest

from gradsmith.cli import main
from tests.tools.port.recorded import VERSION_1

PORT = """
from torch import nn
from tests.tools.port.test_record import fixture_model

print("noise")
instance = fixture_model()

def build():
    return fixture_model()

def with_arguments():
    return fixture_model(), ()

def faulty():
    model = fixture_model()
    model.norm = nn.BatchNorm2d(3, eps=1e-2)
    return model

def renamed():
    model = fixture_model()
    vars(model)["head"] = model._modules["top"] = model._modules.pop("head")
    return model

def broken(size):
    pass
"""


@pytest.fixture
def diff(capfd, monkeypatch, tmp_path):
    (tmp_path / "ported.py").write_text(PORT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name, *flags, recording=VERSION_1):
        monkeypatch.setattr(sys, "argv", ["gradsmith", "diff", str(recording), f"ported.py:{name}", *flags])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capfd.readouterr()

    return run


@pytest.mark.parametrize("name", ["with_arguments", "instance"])
def test_a_faithful_port_exits_with_0(diff, name):
    code, out, _ = diff(name, "--strict")
    assert code == 0
    assert "6 calls compared" in " ".join(out.split())


def test_a_fault_exits_with_1_and_json_is_all_that_is_printed(diff):
    code, out, _ = diff("faulty", "--json")
    assert (code, json.loads(out)["first"]) == (1, "norm")


def test_names(diff):
    assert diff("renamed")[0] == 1
    assert diff("renamed", "--name", "head=top", "--strict")[0] == 0


def test_bad_input_exits_with_2(diff, tmp_path):
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-9])
    cases = [
        (diff("build", recording="cut"), "cut short"),
        (diff("broken"), "takes no arguments"),
        (diff("nn"), "got a `module`"),
        (diff("build", "--name", "head"), "has no `=`"),
    ]
    for (code, out, err), message in cases:
        assert (code, out) == (2, "")
        assert message in err
