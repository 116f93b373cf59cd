"""Forward plus backward in MindSpore: ops against the Cells with `bprop` that one would write by hand."""

import argparse

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

import gradsmith as gs
from benchmarks import timing

# Under NumPy 2, loading this also gets MindSpore past its first operation on a Python scalar.
Layer = gs.mindspore.Layer
BOUND, ZERO, ONE = (Tensor(value, ms.float32) for value in (0.11, 0, 1))


class SelectingBound(nn.Cell):
    def construct(self, x):
        return ops.maximum(x, BOUND)

    def bprop(self, x, out, dout):
        return (ops.select(ops.logical_or(x >= BOUND, dout < ZERO), dout, ZERO),)


class MaskingBound(SelectingBound):
    def bprop(self, x, out, dout):
        return (ops.cast(ops.logical_or(x >= BOUND, dout < ZERO), dout.dtype) * dout,)


class MaskingSign(nn.Cell):
    def construct(self, x):
        return ops.cast(x >= ZERO, x.dtype) * (ONE + ONE) - ONE

    def bprop(self, x, out, dout):
        return (ops.cast(ops.abs(x) <= ONE, dout.dtype) * dout,)


class Rbf(nn.Cell):
    def construct(self, x):
        return ops.exp(-(x * x))

    def bprop(self, x, out, dout):
        return (-(ONE + ONE) * x * out * dout,)


# The op, what its layer binds, and the ways to write it by hand, of which the fastest counts.
CASES = [
    (gs.ops.lower_bound, {"bound": gs.Buffer(0.11)}, [SelectingBound, MaskingBound]),
    (gs.ops.sign_ste, {}, [MaskingSign]),
    (gs.ops.rbf, {}, [Rbf]),
]


def contender(cell, x, dy, *, compiled, kernels=True):
    def value_and_gradient(x, dy):
        y, pullback = ms.vjp(cell, x)
        return y, pullback(dy)[0]

    function = ms.jit(value_and_gradient) if compiled else value_and_gradient

    def step():
        # MindSpore runs ahead of Python, so this waits for both results. It copies neither.
        with gs.config(kernels=kernels):
            return [result.asnumpy() for result in function(x, dy)]

    return step


def row(op, bound, peers, size, compiled):
    x, dy = map(Tensor, np.random.default_rng(0).standard_normal((2, size), np.float32))
    contenders = {peer: contender(peer(), x, dy, compiled=compiled) for peer in peers}
    for name, kernels in (("default", True), ("portable", False)):
        contenders[name] = contender(Layer(op, **bound), x, dy, compiled=compiled, kernels=kernels)
    timing.assert_agree({name: step() for name, step in contenders.items()})
    times = timing.measure(contenders, rounds=9)
    best = min(times[peer] for peer in peers)
    ratio = f"{best.median / times['default'].median:.1f}x"
    mode = "ms.jit" if compiled else "PyNative"
    return op.__name__, f"{size:,}", mode, times["default"], times["portable"], best, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1_000, 1_000_000])
    sizes = parser.parse_args().sizes
    rows = [row(*case, size, compiled) for case in CASES for size in sizes for compiled in (False, True)]
    columns = ["op", "elements", "mode", "gradsmith", "portable", "hand-written", "speed-up"]
    timing.show("MindSpore, float32, forward and backward", columns, rows)


if __name__ == "__main__":
    main()
