"""Draws the charts of the docs.

With the file that `python -m benchmarks.ops --json FILE` wrote, that is docs/images/speed.png. With no file,
it is docs/images/features.png, from the latest runs of the benchmarks of scans, quantisers and `gs.fuse`.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import timing

CONTENDERS = {
    "ordinary": ("hand-written Function", "#b9bec6"),
    "expert": ("expert-tuned Function", "#7d8591"),
    "compile": ("torch.compile, best case", "#e39b3c"),
    "gradsmith": ("gradsmith", "#1f6fc4"),
}


def chart(results):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (key, (label, colour)) in enumerate(CONTENDERS.items()):
        places = [index + (offset - 1.5) * 0.21 for index in range(len(results))]
        times = [1e3 * timings[key][0] for timings in results.values()]
        bars = axes.bar(places, times, 0.2, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", size=7)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("ms, lower is better")
    axes.set_title("Forward plus backward in PyTorch, 1M float32 elements, on the CPU", size=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(CONTENDERS), frameon=False)
    return figure


def features(ratios):
    figure = Figure(figsize=(9, 0.7 + 0.26 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    widths = [ratio - 1 for ratio in ratios.values()]
    axes.barh(list(ratios), widths, left=1, color=CONTENDERS["gradsmith"][1])
    for row, ratio in enumerate(ratios.values()):
        axes.text(max(ratio, 1), row, f" {ratio:.{1 if ratio < 10 else 0}f}x", size=8, va="center")
    axes.set(xscale="log", xlabel="times as fast, forward plus backward on the CPU")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    images = Path(__file__).parent.parent / "docs" / "images"
    if sys.argv[1:]:
        chart(json.loads(Path(sys.argv[1]).read_text())["1M"]).savefig(images / "speed.png", dpi=110)
    else:
        features(json.loads(timing.HEADLINES.read_text())).savefig(images / "features.png", dpi=110)
