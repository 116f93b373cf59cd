"""Large tensors and long runs: time and memory stay linear, indexes are 64-bit, and nothing piles up."""

import argparse
import gc
import time
from pathlib import Path

import torch

import gradsmith as gs
from benchmarks import timing
from benchmarks.cases import both_ways
from gradsmith.kernels.cpu.kernel import Kernel


def resident(field="VmRSS"):
    """In bytes. `VmHWM` is the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def growth():
    rows = []
    for millions in (10, 40, 160):
        x, dy = torch.randn(millions * 10**6).requires_grad_(), torch.ones(millions * 10**6)
        run = both_ways(gs.ops.sign_ste, [x], dy)
        before = resident()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        (seconds, _), *_ = timing.measure({"gradsmith": run}, rounds=3).values()
        peak = resident("VmHWM") - before
        rows.append([f"{millions}M", f"{1e9 * seconds / len(x):.2f}", f"{peak / len(x):.2f}"])
    timing.show("sign_ste, with fresh memory", ["elements", "ns an element", "new bytes an element"], rows)


def wide_indexes():
    """Takes 13 GB."""
    size = 2**31 + 77
    x = torch.full((size,), 2.0, dtype=torch.float16)
    x[-3:] = torch.tensor([-0.5, -2, 0.5])
    y, dx = both_ways(gs.ops.sign_ste, [x.requires_grad_()], torch.ones((), dtype=x.dtype).expand(size))()
    assert (y[-4:].tolist(), dx[-4:].tolist()) == ([1, -1, -1, 1], [0, 1, 0, 1])
    assert dx.count_nonzero() == 2
    print(f"Right to the last of {size:,} elements.")


def sums():
    x, scale = torch.rand(1 << 24), torch.ones((), requires_grad=True)
    total = gs.op(lambda x, scale: x * scale)(x, scale).sum()
    (ours,) = {torch.autograd.grad(total, scale, retain_graph=True)[0].item() for _ in range(20)}
    exact = x.double().sum().item()
    rows = [
        [name, f"{abs(value / exact - 1):.1e}"]
        for name, value in (("gradsmith", ours), ("torch.sum", x.sum()))
    ]
    timing.show("A sum of 16M float32 terms, the same in 20 runs", ["", "relative error"], rows)


def long_run(calls):
    data, rows, start = torch.randn(5000), [], time.perf_counter()
    for call in range(1, calls + 1):
        x = data[: 2 + call % 4999].requires_grad_()
        gs.ops.leaky_relu(x, slope=1 / call).backward(x)
        if call in (calls // 10, calls // 2, calls):
            kernels = sum(type(thing) is Kernel for thing in gc.get_objects())
            rows.append(
                [f"{call:,}", f"{resident() / 2**20:.0f}", kernels, f"{time.perf_counter() - start:.0f}"]
            )
    timing.show("A new shape and option at every call", ["calls", "resident MiB", "kernels", "seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--wide", action="store_true", help="also run 2 ** 31 elements, which takes 13 GB")
    arguments = parser.parse_args()
    long_run(arguments.calls)
    sums()
    growth()
    if arguments.wide:
        wide_indexes()
