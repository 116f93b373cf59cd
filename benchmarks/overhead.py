"""What an op costs besides its arithmetic: each call, the first call, and the import."""

import statistics
import subprocess
import sys
import time

import torch

from benchmarks import timing
from benchmarks.cases import CASES, SHAPES, assert_fused, both_ways, make_inputs
from benchmarks.hand_written import ORDINARY, as_function
from gradsmith import ops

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


def per_call():
    rows = []
    for name, case in CASES.items():
        # Zeros stay finite along the chain, and never become denormal.
        inputs, dy = make_inputs(case, SHAPES["1K"])
        dy.zero_()
        inputs[0].data.zero_()
        assert_fused(both_ways(case.ours, inputs, dy))
        timings = timing.measure(
            {
                "gradsmith": both_ways(chained(case.ours), inputs, dy),
                "ordinary": both_ways(chained(as_function(ORDINARY[name])), inputs, dy),
                "relu": both_ways(chained(torch.relu), inputs[:1], dy),
            }
        )
        ours, ordinary, relu = (one.median for one in timings.values())
        shown = timings["gradsmith"]._replace(median=ours / CHAIN)
        rows.append([name, shown, f"{ours / relu:.2f}", f"{ordinary / relu:.2f}"])
    columns = ["op", "gradsmith", "gradsmith / relu", "ordinary / relu"]
    timing.show(f"Forward and backward of one call in a chain of {CHAIN}, 1K elements", columns, rows)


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
    per_call()
