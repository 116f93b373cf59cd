"""Forward plus backward of nine ops on a GPU, against an eager Function, torch.compile and a device copy."""

import argparse
import sys
import time

import torch

from benchmarks import timing
from benchmarks.cases import CASES, assert_fused, both_ways, make_inputs
from benchmarks.hand_written import EXPERT, ORDINARY, as_function
from benchmarks.ops import compiled

SHAPES = {"1M": (16, 64, 32, 32), "16M": (64, 64, 64, 64), "64M": (256, 64, 64, 64)}
# The target, at 64M elements: this share of a copy's bandwidth, and never slower than torch.compile.
TARGET_SHARE = 0.85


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


def elapsed_time(function, calls):
    """What the caller waits for: the host's time or the device's, whichever is longer."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def device_time(function, calls, delay=10_000_000):
    """The device's time alone, as when the host runs ahead. The device spins until every call is queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # More would fill the driver's queue, and the host would then wait for the device.
    calls = min(calls, 10)
    torch.cuda._sleep(delay)
    start.record()
    for _ in range(calls):
        function()
    end.record()
    was_ahead = not start.query()
    end.synchronize()
    if was_ahead:
        return start.elapsed_time(end) / 1000 / calls
    assert delay < 2**31, "a contender waits for the device"
    return device_time(function, calls, 4 * delay)


TIMERS = {"device time": device_time, "elapsed time": elapsed_time}


def rows(name, size):
    """One for each timer."""
    inputs, dy = make_inputs(CASES[name], SHAPES[size], "cuda")
    functions = {
        "gradsmith": both_ways(CASES[name].ours, inputs, dy),
        "ordinary": both_ways(as_function(ORDINARY[name]), inputs, dy),
        "expert": both_ways(as_function(EXPERT[name]), inputs, dy),
        **compiled(name, inputs, dy),
    }
    check_agreement(functions)
    assert_fused(functions["gradsmith"])
    target, moved = torch.empty_like(dy), bytes_moved(CASES[name].ours, inputs, dy)
    functions["copy"] = lambda: target.copy_(dy)
    functions["relu"] = both_ways(torch.relu, inputs[:1], dy)
    for timer in TIMERS.values():
        timings = timing.measure(functions, rounds=9, timer=timer)
        seconds = {label: found.median for label, found in timings.items()}
        ours = seconds["gradsmith"]
        share = (moved / ours) / (2 * dy.nbytes / seconds["copy"])
        eager = min(seconds["ordinary"], seconds["expert"]) / ours
        compiler = min(seconds["compile"], seconds["compile, recomputing"]) / ours
        verdict = "" if size != "64M" else "met" if share >= TARGET_SHARE and compiler >= 1 else "missed"
        ratios = (f"{ratio:.2f}" for ratio in (eager, compiler, seconds["relu"] / ours))
        yield [name, timings["gradsmith"], f"{moved / ours / 1e9:.0f}", f"{share:.0%}", *ratios, verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"This benchmark needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    columns = ["op", "gradsmith", "GB/s", "of a copy's", "eager", "compile", "relu", "target"]
    for size in arguments.sizes:
        tables = zip(*(list(rows(name, size)) for name in arguments.ops), strict=True)
        for timer, table in zip(TIMERS, tables, strict=True):
            title = f"{size} float32 elements on {torch.cuda.get_device_name()}, {timer}"
            timing.show(f"{title}: each peer's over gradsmith's", columns, table)


if __name__ == "__main__":
    main()
