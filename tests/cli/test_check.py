import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gradsmith import cli

FAULTY, SOUND = "tests.tools.check.faulty", "tests.tools.check.sound"

NOISY = """
import atexit, ctypes, os
import gradsmith as gs

print("importing")
ctypes.CDLL(None).puts(b"from C")
atexit.register(print, "leaving")

@gs.op
def square(x):
    os.write(1, b"tracing")
    return x * x

@square.grad
def _(dy, x):
    return dy * x
"""


def in_a_process(*arguments):
    command = [sys.executable, "-c", "from gradsmith.cli import main; main()", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([f"{SOUND}:Sign", "--against", "gradsmith.ops:sign_ste", "--strict"], 0, "note surrogate"),
        ([f"{SOUND}:Sign", "--against", "gradsmith.ops:round_ste"], 1, "error value-mismatch"),
        ([f"{FAULTY}:TutorialSign"], 1, "dy[x > 1] = 0"),
        ([f"{FAULTY}:KeepsItsResult"], 0, "warning leaks-memory"),
        ([f"{FAULTY}:KeepsItsResult", "--strict"], 1, "warning leaks-memory"),
    ],
)
def test_the_report_and_the_exit_status(arguments, status, words):
    result = CliRunner().invoke(cli._app(), ["check", *arguments])
    assert result.exit_code == status
    assert words in result.stdout


def test_what_the_target_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "my ops.py").write_text(NOISY)
    result = in_a_process(f"{tmp_path / 'my ops.py'}:square", "--json")
    assert result.returncode == 1
    assert [finding["code"] for finding in json.loads(result.stdout)["findings"]] == ["wrong-grad"]
    assert all(words in result.stderr for words in ("importing", "from C", "tracing", "leaving"))


def test_bad_input_exits_with_2_and_no_traceback(tmp_path):
    result = in_a_process(f"{tmp_path / 'absent.py'}:Sign")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: There is no file")
    assert len(result.stderr.splitlines()) == 2


def test_a_missing_argument_is_named():
    result = in_a_process()
    assert result.returncode == 2
    assert "Missing argument" in result.stderr


SEVERAL = """
import jax
import tensorflow as tf
import torch
from tests.tools.check.faulty import TutorialSign

class NeedsHelp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, table):
        return x * table["scale"].pop()

class Layer(torch.nn.Module):
    class Inner(TutorialSign):
        pass

Alias = Layer.Inner

@jax.custom_jvp
def twice(x):
    return 2 * x

twice.defjvps(lambda tangent, y, x: 2 * tangent)

@tf.custom_gradient
def thrice(x):
    return 3 * x, lambda dy: 3 * dy
"""


def test_with_no_name_every_op_of_the_file_is_checked(tmp_path):
    (tmp_path / "several.py").write_text(SEVERAL)
    result = CliRunner().invoke(cli._app(), ["check", str(tmp_path / "several.py"), "--json"])
    saved = json.loads(result.stdout)
    assert (result.exit_code, saved["checked"]) == (1, ["Layer.Inner", "twice", "thrice"])
    assert [one["code"] for one in saved["findings"] if one["severity"] != "note"] == ["mutates-grad"]
    assert [one["where"] for one in saved["findings"] if "needs examples" in one["message"]] == ["NeedsHelp"]


def test_a_module_with_no_op_says_so_and_against_needs_a_name():
    result = CliRunner().invoke(cli._app(), ["check", "tests.processes"])
    assert (result.exit_code, "no custom op" in result.stdout) == (0, True)
    result = CliRunner().invoke(cli._app(), ["check", SOUND, "--against", "gradsmith.ops:sign_ste"])
    assert "compares one op" in str(result.exception)
