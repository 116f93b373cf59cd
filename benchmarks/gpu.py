"""Forward plus backward of nine ops on a GPU, against an eager Function, torch.compile and a device copy."""

import argparse
import sys
import warnings

import torch

from benchmarks import timing
from benchmarks.cases import CASES, both_ways, make_inputs
from benchmarks.hand_written import EXPERT, ORDINARY, as_function
from benchmarks.ops import compiled
from gradsmith import ops

SHAPES = {"1M": (16, 64, 32, 32), "16M": (64, 64, 64, 64), "64M": (256, 64, 64, 64)}
# The target, at 64M elements: this share of a copy's bandwidth, and never slower than torch.compile.
TARGET_SHARE = 0.85
# Calls queued between two waits, so that the wait itself hardly counts.
BATCH = 10


def bytes_moved(function, inputs, dy):
    """Forward reads the inputs and writes y and any bits. Backward reads dy and what was saved."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = both_ways(function, inputs, dy)()
    packed = [tensor for tensor in saved if tensor.dtype == torch.uint8]
    return sum(tensor.nbytes for tensor in (*inputs, *results, dy, *saved, *packed))


def check_agreement(functions):
    expected = functions["gradsmith"]()
    for name, function in functions.items():
        for actual, wanted in zip(function(), expected, strict=True):
            # A sum's error goes with the size of its terms, however small the sum turns out.
            atol = 1e-4 * max(1, wanted.detach().abs().max().item())
            torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=atol, msg=f"{name} differs")


def batched(function):
    def run():
        for _ in range(BATCH):
            function()
        torch.cuda.synchronize()

    return run


def row(name, size):
    inputs, dy = make_inputs(CASES[name], SHAPES[size], "cuda")
    assert "fused Triton kernels" in ops.rbf.explain(dy)
    functions = {
        "gradsmith": both_ways(CASES[name].ours, inputs, dy),
        "ordinary": both_ways(as_function(ORDINARY[name]), inputs, dy),
        "expert": both_ways(as_function(EXPERT[name]), inputs, dy),
        **compiled(name, inputs, dy),
    }
    check_agreement(functions)
    target = torch.empty_like(dy)
    functions["copy"] = lambda: target.copy_(dy)
    timings = timing.measure({label: batched(function) for label, function in functions.items()})
    seconds = {label: found.median / BATCH for label, found in timings.items()}
    ours = seconds["gradsmith"]
    bandwidth = bytes_moved(CASES[name].ours, inputs, dy) / ours
    share = bandwidth / (2 * dy.nbytes / seconds["copy"])
    eager = min(seconds["ordinary"], seconds["expert"]) / ours
    compiler = min(seconds["compile"], seconds["compile, recomputing"]) / ours
    verdict = "" if size != "64M" else "met" if share >= TARGET_SHARE and compiler >= 1 else "missed"
    own = timing.Timing(ours, timings["gradsmith"].spread)
    return [name, own, f"{bandwidth / 1e9:.0f}", f"{share:.0%}", f"{eager:.2f}", f"{compiler:.2f}", verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"This benchmark needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    # A figure for the portable path must not pass for the kernels'.
    warnings.filterwarnings("error", "An op takes the portable path")
    columns = ["op", "gradsmith", "GB/s", "of a copy's", "eager / ours", "compile / ours", "target"]
    for size in arguments.sizes:
        rows = [row(name, size) for name in arguments.ops]
        timing.show(f"{size} float32 elements on {torch.cuda.get_device_name()}", columns, rows)


if __name__ == "__main__":
    main()
