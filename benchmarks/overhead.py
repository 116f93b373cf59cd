"""What an op costs besides its arithmetic: each call, the first call, and the import."""

import statistics
import subprocess
import sys
import time
from itertools import count
from unittest.mock import patch

import torch

from benchmarks import timing
from benchmarks.cases import CASES, SHAPES, assert_fused, both_ways, make_inputs
from benchmarks.hand_written import ORDINARY, as_function
from gradsmith import ops
from gradsmith.frameworks.torch.eager import native
from gradsmith.frameworks.torch.eager.route import BoundBackward
from gradsmith.torch import Layer

CHAIN = 50
IMPORT = (
    "import numpy, time; start = time.perf_counter(); import gradsmith; print(time.perf_counter() - start)"
)


def chained(function):
    def run(x, *others):
        for _ in range(CHAIN):
            x = function(x, *others)
        return x

    return run


def in_python(function):
    """`function`, without the native node."""

    def run():
        module, native.MODULE = native.MODULE, None
        try:
            return function()
        finally:
            native.MODULE = module

    return run


def ways(function):
    """It runs in Python, and on the native node too if that has been built."""
    assert_fused(in_python(function))
    if native.MODULE is None:
        return {"Python": function}
    with patch.object(BoundBackward, "backward_for", side_effect=AssertionError("backward ran in Python")):
        assert type(function()[0].grad_fn).__name__ == "CppFunction"
    return {"Python": in_python(function), "native": function}


class Empty(torch.autograd.Function):
    """The least that an op in Python can cost: it saves its input and allocates, and computes nothing."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, dy):
        return torch.empty_like(*ctx.saved_tensors)


def floor():
    inputs, dy = [torch.zeros(SHAPES["1K"], requires_grad=True)], torch.zeros(SHAPES["1K"])
    functions = {"relu": torch.relu, "empty": Empty.apply}
    timings = timing.measure({name: both_ways(chained(one), inputs, dy) for name, one in functions.items()})
    print(f"A Function that computes nothing: {timings['empty'].median / timings['relu'].median:.2f} x relu")


def per_form():
    bound, weight = torch.zeros(1), torch.ones(16, 1, 1, requires_grad=True)
    forms = {
        "sign_ste(x)": (ops.sign_ste, torch.relu),
        "sign_ste(x, clip=0.5)": (lambda x: ops.sign_ste(x, clip=0.5), torch.relu),
        "lower_bound(x, bound)": (lambda x: ops.lower_bound(x, bound), torch.relu),
        "prelu(x, weight)": (lambda x: ops.prelu(x, weight), torch.relu),
        "Layer(sign_ste)": (Layer(ops.sign_ste), torch.nn.ReLU()),
    }
    rows = []
    for name, (ours, relu) in forms.items():
        for size, shape in {"1K": SHAPES["1K"], "16K": (4, 16, 16, 16)}.items():
            inputs, dy = [torch.zeros(shape, requires_grad=True)], torch.zeros(shape)
            contenders = ways(both_ways(chained(ours), inputs, dy))
            timings = timing.measure({**contenders, "relu": both_ways(chained(relu), inputs, dy)})
            base = timings.pop("relu")
            ratios = [f"{one.median / base.median:.2f}" for one in timings.values()]
            rows.append([name, size, base._replace(median=base.median / CHAIN), *ratios])
    columns = ["call", "elements", "relu", *(f"{way} / relu" for way in contenders)]
    timing.show(f"Forward and backward in a chain of {CHAIN}. A layer's relu is nn.ReLU", columns, rows)


def new_shape():
    sizes = count(100)

    def run():
        x = torch.zeros(next(sizes), 3, requires_grad=True)
        return both_ways(ops.sign_ste, [x], x)()

    timing.show("Forward and backward in a new shape", ["node", "time"], timing.measure(ways(run)).items())


def per_call():
    rows = []
    for name, case in CASES.items():
        # Zeros stay finite along the chain, and never become denormal.
        inputs, dy = make_inputs(case, SHAPES["1K"])
        dy.zero_()
        inputs[0].data.zero_()
        contenders = {
            **ways(both_ways(chained(case.ours), inputs, dy)),
            "ordinary": both_ways(chained(as_function(ORDINARY[name])), inputs, dy),
        }
        timings = timing.measure({**contenders, "relu": both_ways(chained(torch.relu), inputs[:1], dy)})
        relu = timings.pop("relu")
        rows.append([name, *(f"{one.median / relu.median:.2f}" for one in timings.values())])
    columns = ["op", *(f"{way} / relu" for way in contenders)]
    timing.show(f"Forward and backward of each op in a chain of {CHAIN}, 1K elements", columns, rows)


def first_call():
    """In a process that has imported the compiler, and not yet seen the op."""
    both_ways(ops.silu, *make_inputs(CASES["rbf"], SHAPES["64K"]))()
    rows = []
    for name, case in CASES.items():
        run = both_ways(case.ours, *make_inputs(case, SHAPES["64K"]))
        start = time.perf_counter()
        run()
        rows.append([name, f"{1e3 * (time.perf_counter() - start):.0f} ms"])
    runs = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    rows.append(["import gradsmith, after NumPy", f"{1e3 * statistics.median(runs):.0f} ms"])
    timing.show("The first forward and backward", ["op", "time"], rows)


if __name__ == "__main__":
    first_call()
    per_form()
    floor()
    per_call()
    new_shape()
