import json
import os
import subprocess

import numpy as np

from gradsmith.tools.doctor import self_test
from tests.processes import MAIN_PYTHON, MXNET_PYTHON, ROOT


def doctor(python, **env):
    command = [python.with_name("gradsmith"), "doctor", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    return result.returncode, {row["part"]: row for row in json.loads(result.stdout)["parts"]}


def passed(parts):
    return {name for name, row in parts.items() if row["outcome"] == "passed"}


def test_every_framework_of_the_main_environment_passes():
    code, parts = doctor(MAIN_PYTHON)
    assert code == 0
    assert passed(parts) - {"GPU"} == {"numpy", "torch", "mindspore", "jax", "tensorflow", "keras"}
    assert "fused CPU kernels" in parts["torch"]["detail"]
    assert "OpenMP pool," in parts["thread pool"]["detail"]
    assert "autograd node" in parts["native part"]["detail"]
    assert "not installed" in parts["mxnet"]["detail"]
    assert {"GPU", "CPU kernels"} <= parts.keys()


def test_a_framework_that_fails_to_import_is_named_and_the_rest_still_run(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "numpy.py").write_text("raise ImportError('a file of the current folder')")
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "jax.py").write_text("raise ImportError('a broken install')")
    code, parts = doctor(MXNET_PYTHON, PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT / "src")]))
    assert (code, passed(parts)) == (1, {"numpy", "mxnet"})
    assert (parts["jax"]["outcome"], parts["jax"]["detail"]) == ("FAILED", "ImportError: a broken install")


def test_a_wrong_gradient_fails_the_self_test():
    inputs = self_test.X, self_test.WEIGHT
    results = [self_test.probe(*inputs), np.ones_like(self_test.X), np.ones(3)]
    assert self_test._judged("", "", results, "").detail.startswith("the gradient is wrong")
