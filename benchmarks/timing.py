"""Times contenders against each other in one interleaved run, so that drift and noise fall on all alike."""

import gc
import json
import os
import platform
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Another process on a tenth of one core is enough to distort OpenMP timings.
FOREIGN_LOAD_LIMIT = 0.1
HEADLINES = Path(__file__).parent.parent / "build" / "headlines.json"


class Timing(NamedTuple):
    median: float  # seconds a call
    spread: float  # the interquartile range, as a share of the median

    def __str__(self):
        scale, unit = (1e6, "us") if self.median < 1e-3 else (1e3, "ms")
        return f"{self.median * scale:.3g} {unit} ±{self.spread / 2:.0%}"


def assert_agree(results, rtol=1e-4, atol=1e-5):
    """`results` maps each contender to its arrays: value, then gradients. The first is the reference."""
    (first, expected), *others = results.items()
    for name, arrays in others:
        for actual, wanted in zip(arrays, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol, atol, err_msg=f"{name} differs from {first}")


def wall_time(function, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def measure(contenders, rounds=15, seconds=0.01, timer=wall_time):
    """A Timing for each function. Each round gives every contender about `seconds`, or one call if longer."""
    calls = {}
    for name, function in contenders.items():
        function()
        calls[name] = max(1, round(seconds / min(timer(function, 1) for _ in range(3))))
    samples = {name: [] for name in contenders}
    order = np.random.default_rng(0)
    start, foreign = time.perf_counter(), _foreign_seconds()
    gc.disable()
    try:
        for _ in range(rounds):
            for name in order.permutation(list(contenders)):
                # Untimed: the previous contender has left its own data in the caches.
                contenders[name]()
                samples[name].append(timer(contenders[name], calls[name]))
    finally:
        gc.enable()
    # The kernel counts in ticks of 10 ms, so a few of them mean nothing.
    load = (_foreign_seconds() - foreign - 0.03) / (time.perf_counter() - start)
    if load > FOREIGN_LOAD_LIMIT:
        print(
            f"Warning: other processes took {load:.1f} cores. These timings are not reliable.",
            file=sys.stderr,
        )
    return {name: _summary(times) for name, times in samples.items()}


def headline(label, peer, ours):
    """Keeps one speed-up for `benchmarks.chart`, in place of any earlier one with that label."""
    kept = json.loads(HEADLINES.read_text()) if HEADLINES.exists() else {}
    HEADLINES.parent.mkdir(exist_ok=True)
    HEADLINES.write_text(json.dumps({**kept, label: peer.median / ours.median}))


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"


def show(title, columns, rows):
    table = Table(*columns, title=Text(title), caption=Text(hardware()))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def _summary(times):
    low, median, high = statistics.quantiles(times, n=4)
    return Timing(median, (high - low) / median)


def _foreign_seconds():
    """The processor time that everything else has had, a hypervisor included. Only Linux tells."""
    stat = Path("/proc/stat")
    if not stat.exists():
        return 0.0
    user, nice, system, _, _, interrupts, soft, stolen = map(int, stat.read_text().split()[1:9])
    return (user + nice + system + interrupts + soft + stolen) / os.sysconf(
        "SC_CLK_TCK"
    ) - time.process_time()
