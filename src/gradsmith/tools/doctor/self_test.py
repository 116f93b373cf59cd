"""The self-test of one framework. It runs in a process of its own, and prints a row for each part."""

import importlib
import json
from typing import Any, NamedTuple

import numpy as np

from gradsmith import ops
from gradsmith.adapters import CHECKER, MACHINE
from gradsmith.adapters.checking import Job, Seen
from gradsmith.adapters.undo import Undo
from gradsmith.kernels import gpu
from gradsmith.language.maths import Tensor
from gradsmith.runtime.op import op

# Frameworks print too.
MARK = "gradsmith row: "
FAILED = "FAILED"


class Row(NamedTuple):
    """One line of the doctor's table."""

    part: str
    version: str
    outcome: str
    detail: str


@op
def probe(x: Tensor, weight: Tensor) -> Tensor:
    """A rule, a smooth function and a broadcast sum."""
    return ops.sign_ste(x) + weight * ops.rbf(x)


X, WEIGHT = np.linspace(-2, 2, 99, dtype=np.float32).reshape(33, 3), np.array([1, -2, 3], np.float32)


def main(name: str) -> None:
    version = str(importlib.import_module(name).__version__)
    if name == "numpy":
        _tell(_judged(name, version, [probe(X, WEIGHT), *probe.vjp(1, X, WEIGHT)], "the reference evaluator"))
    elif name == "keras":
        keras = importlib.import_module(name)
        inputs = keras.Variable(X), keras.Variable(WEIGHT)
        results = map(keras.ops.convert_to_numpy, [probe(*inputs), *probe.vjp(1, *inputs)])
        _tell(_judged(name, version, list(results), f"on the {keras.backend.backend()} backend"))
    else:
        _tell(_through_autograd(name, name, version))
    if name in MACHINE.frameworks():
        machine = MACHINE.of(name)
        _tell(Row("thread pool", "", "", machine.thread_pool()))
        _tell(Row("native part", "", "", machine.native_part()))
        if (like := machine.on_gpu()) is None:
            triton = gpu.unavailable() or "Triton is installed"
            _tell(Row("GPU", "", "", f"{name} finds no CUDA device; {triton}"))
        else:
            _tell(_through_autograd("GPU", name, "", like))


def _tell(row: Row) -> None:
    print(f"\n{MARK}{json.dumps(row)}", flush=True)


def _through_autograd(part: str, framework: str, version: str, like: Any = None) -> Row:
    adapter = CHECKER.of(framework)
    values = []

    def upstream(results: Any) -> list[Any]:
        values.append(adapter.array(results[0]))
        return [adapter.tensor(np.ones(X.shape), "float32", like)]

    with Undo() as undo:
        adapter.set_modes(undo)
        inputs = [adapter.tensor(array, "float32", like) for array in (X, WEIGHT)]
        gradients = adapter.run(Job(lambda tensors: [probe(*tensors)], inputs, [0, 1], upstream, Seen()))
        path = probe.explain(*inputs).rpartition("path:")[2].strip()
    return _judged(part, version, [values[0], *map(adapter.array, gradients)], path)


def _judged(part: str, version: str, results: list[Any], detail: str) -> Row:
    bell = np.exp(-X * X)
    expected = {
        "value": np.where(X >= 0, 1, -1) + WEIGHT * bell,
        "gradient": (abs(X) <= 1) - 2 * X * WEIGHT * bell,
        "broadcast gradient": bell.sum(0),
    }
    for (name, wanted), actual in zip(expected.items(), results, strict=True):
        if np.shape(actual) != wanted.shape or not np.allclose(actual, wanted, rtol=1e-5, atol=1e-5):
            return Row(part, version, FAILED, f"the {name} is wrong, on this path: {detail}")
    return Row(part, version, "passed", detail)
