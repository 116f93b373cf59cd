"""Forward plus backward of ops with reductions, against eager torch and `torch.compile` of the same."""

import argparse
from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.cases import assert_fused, both_ways, reuse_memory
from gradsmith import ops
from gradsmith.ops.scaled import NF4_LEVELS

SHAPES = {"1M": (1024, 1024), "16M": (16_384, 1024)}
LEVELS = torch.tensor(NF4_LEVELS)


class Straight(torch.autograd.Function):
    """The cheapest way to write it: backward hands `dy` on, and nothing is saved."""

    @staticmethod
    def forward(ctx, function, x):
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        return None, dy


def int4(x):
    groups = x.view(-1, 32)
    factor = torch.tensor(7.0) / groups.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    return ((groups * factor).round() / factor).view(x.shape)


def mxfp4(x):
    groups = x.view(-1, 32)
    bits = groups.abs().amax(-1, keepdim=True).view(torch.int32)
    scale = (((bits >> 23) - 2).clamp(min=1) << 23).view(torch.float32)
    scaled = (groups / scale).clamp(-6, 6)
    gap = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / gap).round() * gap * scale).view(x.shape)


def nf4_by_search(x):
    groups = x.view(-1, 64)
    largest = groups.abs().amax(-1, keepdim=True)
    return (LEVELS[torch.bucketize(groups / largest, (LEVELS[1:] + LEVELS[:-1]) / 2)] * largest).view(x.shape)


def nf4_by_choices(x):
    groups = x.view(-1, 64)
    largest = groups.abs().amax(-1, keepdim=True)
    scaled, level = groups / largest, -1.0
    for low, high in pairwise(NF4_LEVELS):
        level = torch.where(scaled > (low + high) / 2, high, level)
    return (level * largest).view(x.shape)


def bitnet(w):
    factor = 1 / w.abs().mean().clamp(min=1e-5)
    return (w * factor).round().clamp(-1, 1) / factor


def straight(function):
    return lambda x: Straight.apply(function, x)


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


# Ours, the best for eager torch, and the best to compile.
CASES = {
    "int4": (partial(ops.absmax_quantize, bits=4, group=32), straight(int4), straight(int4)),
    "rms_norm": (ops.rms_norm, rms_norm, rms_norm),
    "mxfp4": (ops.mx_quantize, straight(mxfp4), straight(mxfp4)),
    "nf4": (ops.nf4_quantize, straight(nf4_by_search), straight(nf4_by_choices)),
    "bitnet": (ops.bitnet_weight, straight(bitnet), straight(bitnet)),
}


def contenders(name, shape, peers):
    ours, eager, compilable = CASES[name]
    random = torch.Generator().manual_seed(0)
    x, dy, weight = (torch.randn(own, generator=random) for own in (shape, shape, shape[-1:]))
    inputs = [tensor.requires_grad_() for tensor in ([x, weight] if name == "rms_norm" else [x])]
    torch.compiler.reset()
    functions = {"eager": eager, "compile": torch.compile(compilable, fullgraph=True, dynamic=False)}
    found = {"gradsmith": both_ways(ours, inputs, dy)}
    assert_fused(found["gradsmith"])
    expected = found["gradsmith"]()
    for peer in peers:
        found[peer] = both_ways(functions[peer], inputs, dy)
        for actual, wanted in zip(found[peer](), expected, strict=True):
            # An element that lies on a tie may fall on either side.
            differs = (actual - wanted).abs() > 1e-4 * wanted.abs().max()
            assert differs.float().mean() < 1e-5, f"{peer} differs from gradsmith for {name}"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--peers", nargs="+", choices=("eager", "compile"), default=["eager", "compile"])
    arguments = parser.parse_args()
    reuse_memory()
    for size in arguments.sizes:
        rows = []
        for name in arguments.ops:
            timings = timing.measure(
                contenders(name, SHAPES[size], arguments.peers), 7 if size == "16M" else 15
            )
            ours = timings["gradsmith"]
            if size == "1M" and "eager" in timings:
                timing.headline(f"{name}, 1M, against eager torch", timings["eager"], ours)
            rows.append(
                [name, ours, *(f"{timings[peer].median / ours.median:.2f}" for peer in arguments.peers)]
            )
        timing.show(
            f"{size} float32 elements: each peer's time over gradsmith's",
            ["op", "gradsmith", *arguments.peers],
            rows,
        )


if __name__ == "__main__":
    main()
