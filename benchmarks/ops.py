"""Forward plus backward of nine ops in PyTorch, against every other way to get them."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks import timing
from benchmarks.cases import CASES, SHAPES, assert_fused, both_ways, make_inputs, reuse_memory
from benchmarks.hand_written import EXPERT, ORDINARY, as_function

PEERS = ("ordinary", "expert", "compile", "built-in", "jax.jit", "copy")


def compiled(name, inputs, dy):
    """Plain, and under checkpointing, which recomputes masks rather than saving them. The faster counts."""
    torch.compiler.reset()
    function = as_function(ORDINARY[name])
    variants = {
        "compile": function,
        "compile, recomputing": lambda *x: checkpoint(function, *x, use_reentrant=False),
    }
    compile_ = partial(torch.compile, fullgraph=True, dynamic=False)
    return {label: both_ways(compile_(variant), inputs, dy) for label, variant in variants.items()}


def jitted(name, inputs, dy):
    """Two programs, as there is a network between forward and backward in real use."""
    import jax

    forward, backward = (jax.jit(partial(function, jax.numpy)) for function in ORDINARY[name])
    dy, *inputs = (jax.numpy.asarray(tensor.detach().numpy()) for tensor in (dy, *inputs))
    return lambda: jax.block_until_ready((forward(*inputs), *backward(dy, *inputs)))


def copying(inputs, dy):
    """Writes as many bytes as the value and the gradients have."""
    sources = [tensor.detach() for tensor in (dy, *inputs)]
    return lambda: [tensor.clone() for tensor in sources]


def contenders(name, size, peers):
    case = CASES[name]
    inputs, dy = make_inputs(case, SHAPES[size])
    makers = {
        "ordinary": lambda: {"ordinary": both_ways(as_function(ORDINARY[name]), inputs, dy)},
        "expert": lambda: {"expert": both_ways(as_function(EXPERT[name]), inputs, dy)},
        "compile": lambda: compiled(name, inputs, dy),
        "built-in": lambda: {"built-in": both_ways(case.built_in, inputs, dy)},
        "jax.jit": lambda: {"jax.jit": jitted(name, inputs, dy)},
        "copy": lambda: {"copy": copying(inputs, dy)},
    }
    found = {"gradsmith": both_ways(case.ours, inputs, dy)}
    assert_fused(found["gradsmith"])
    for peer in peers:
        found.update(makers[peer]())
    check_agreement(found, different={"copy", *([] if case.is_same else ["built-in"])})
    return found


def check_agreement(functions, different):
    def arrays(function):
        return [np.asarray(result.detach() if torch.is_tensor(result) else result) for result in function()]

    expected = arrays(functions["gradsmith"])
    for name in functions.keys() - {"gradsmith", *different}:
        for actual, wanted in zip(arrays(functions[name]), expected, strict=True):
            # A sum's error goes with the size of its terms, however small the sum turns out.
            atol = 1e-5 * max(1, float(abs(wanted).max()))
            timing.assert_agree({"gradsmith": [wanted], name: [actual]}, atol=atol)


def run(name, size, peers):
    timings = timing.measure(contenders(name, size, peers), rounds=7 if size == "16M" else 15)
    if "compile" in peers:
        timings["compile"] = min(timings["compile"], timings.pop("compile, recomputing"))
    return timings


def report(size, results, peers):
    rows, ratios = [], {peer: [] for peer in peers}
    for name, timings in results.items():
        cells = []
        for peer in peers:
            ratios[peer].append(timings[peer].median / timings["gradsmith"].median)
            label = f" {CASES[name].built_in_name}" if peer == "built-in" else ""
            cells.append(f"{ratios[peer][-1]:.2f} ±{timings[peer].spread / 2:.0%}{label}")
        rows.append([name, timings["gradsmith"], *cells])
    rows.append(["geometric mean", "", *(f"{statistics.geometric_mean(ratios[peer]):.2f}" for peer in peers)])
    timing.show(
        f"{size} float32 elements: each peer's time over gradsmith's", ["op", "gradsmith", *peers], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--json", type=Path, help="also write the timings here, for benchmarks.chart")
    arguments = parser.parse_args()
    reuse_memory()
    results = {}
    for size in arguments.sizes:
        results[size] = {name: run(name, size, arguments.peers) for name in arguments.ops}
        report(size, results[size], arguments.peers)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
