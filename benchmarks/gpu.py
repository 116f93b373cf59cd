"""Forward plus backward of eleven ops on a GPU, against eager torch, torch.compile and a device copy."""

import argparse
import sys
import time

import torch

import gradsmith as gs
from benchmarks import timing
from benchmarks.cases import CASES as ELEMENTWISE
from benchmarks.cases import Case, assert_fused, both_ways, make_inputs
from benchmarks.hand_written import EXPERT, ORDINARY, as_function
from benchmarks.ops import compiled

SHAPES = {"1M": (16, 64, 32, 32), "16M": (64, 64, 64, 64), "64M": (256, 64, 64, 64)}
# The target, at 64M elements: this share of a copy's bandwidth, and never slower than torch.compile.
TARGET_SHARE = 0.85
GROUP = 32
fire = as_function(ORDINARY["spike_atan"])


@gs.scan
def lif(x, decay, v=gs.State(0.0)):
    """Time is the first axis, so the three sizes have 16, 64 and 256 steps."""
    v = decay * v + x
    spike = gs.ops.spike_atan(v - 1)
    return spike, v * (1 - spike)


def lif_in_torch(x, decay):
    spikes, v = [], torch.zeros_like(x[0])
    for now in x.unbind():
        v = decay * v + now
        spikes.append(fire(v - 1))
        v = v * (1 - spikes[-1])
    return torch.stack(spikes)


@gs.op
def int4(x):
    scale = gs.maximum(gs.amax(abs(x), group=GROUP), 1e-5) * (1 / 7)
    return gs.round(x / scale) * scale


int4.grad(lambda dy, x: dy)


class Int4(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        groups = x.view(-1, GROUP)
        scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-5) * (1 / 7)
        return ((groups / scale).round() * scale).view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


# The scan and the group quantiser, as eager torch has them.
IN_TORCH = {"lif": lif_in_torch, "int4": Int4.apply}
CASES = {
    **ELEMENTWISE,
    "lif": Case(lif, "relu", torch.relu, "channels"),
    "int4": Case(int4, "relu", torch.relu),
}


def bytes_moved(function, inputs, dy):
    """Forward reads the inputs and writes y and any bits. Backward reads dy and what was saved."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = both_ways(function, inputs, dy)()
    packed = [tensor for tensor in saved if tensor.dtype == torch.uint8]
    # A gradient that is `dy` itself is neither read nor written.
    passed_on = 2 * dy.nbytes * any(result.data_ptr() == dy.data_ptr() for result in results)
    return sum(tensor.nbytes for tensor in (*inputs, *results, dy, *saved, *packed)) - passed_on


def check_agreement(functions, outliers):
    """`outliers` is the share of values that may differ."""
    expected = functions["gradsmith"]()
    for name, function in functions.items():
        for actual, wanted in zip(function(), expected, strict=True):
            # A sum's error goes with the size of its terms, however small the sum turns out.
            atol = 1e-4 * max(1, wanted.detach().abs().max().item())
            wrong = int((~torch.isclose(actual, wanted, rtol=1e-4, atol=atol)).sum())
            assert actual.shape == wanted.shape
            assert wrong <= outliers * wanted.numel(), f"{name} differs"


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


def peers(name, inputs, dy):
    """The eager ones, and the compiled ones."""
    if name not in IN_TORCH:
        written = {"ordinary": ORDINARY[name], "expert": EXPERT[name]}
        eager = {label: both_ways(as_function(one), inputs, dy) for label, one in written.items()}
        return eager, compiled(name, inputs, dy)
    torch.compiler.reset()
    whole = torch.compile(IN_TORCH[name], fullgraph=True, dynamic=False)
    return {"eager": both_ways(IN_TORCH[name], inputs, dy)}, {"compile": both_ways(whole, inputs, dy)}


def rows(name, size):
    """One for each timer."""
    inputs, dy = make_inputs(CASES[name], SHAPES[size], "cuda")
    eagers, compilers = peers(name, inputs, dy)
    functions = {"gradsmith": both_ways(CASES[name].ours, inputs, dy), **eagers, **compilers}
    # The compiler's division is approximate, which moves a few of the quantiser's values by one level.
    check_agreement(functions, 1e-5 if name == "int4" else 0)
    assert_fused(functions["gradsmith"])
    target, moved = torch.empty_like(dy), bytes_moved(CASES[name].ours, inputs, dy)
    functions["copy"] = lambda: target.copy_(dy)
    functions["relu"] = both_ways(torch.relu, inputs[:1], dy)
    for timer in TIMERS.values():
        timings = timing.measure(functions, rounds=9, timer=timer)
        seconds = {label: found.median for label, found in timings.items()}
        ours = seconds["gradsmith"]
        share = (moved / ours) / (2 * dy.nbytes / seconds["copy"])
        eager = min(map(seconds.get, eagers)) / ours
        compiler = min(map(seconds.get, compilers)) / ours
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
