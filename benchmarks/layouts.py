"""Other layouts and dtypes, against contiguous float32 with channels on axis 1, at 1M elements."""

import torch

from benchmarks import timing
from benchmarks.cases import CASES, SHAPES, assert_fused, both_ways, make_inputs, reuse_memory

SHAPE = SHAPES["1M"]


def variants(case):
    inputs, dy = make_inputs(case, SHAPE)

    def changed(change, channels=lambda vector: vector):
        tensors = [(change if x.shape == SHAPE else channels)(x.detach()).requires_grad_() for x in inputs]
        return both_ways(case.ours, tensors, change(dy))

    found = {
        "float32": changed(lambda x: x),
        "channels_last": changed(lambda x: x.contiguous(memory_format=torch.channels_last)),
        "bfloat16": changed(torch.Tensor.bfloat16),
        "float16": changed(torch.Tensor.half),
    }
    if case.second_input == "channels":
        for axis in (0, 2, 3):
            shape = (-1, *[1] * (3 - axis))
            found[f"axis {axis}"] = changed(lambda x: x, lambda v, n=SHAPE[axis], to=shape: v[:n].reshape(to))
    return found


def main():
    reuse_memory()
    others = ["channels_last", "bfloat16", "float16", "axis 0", "axis 2", "axis 3"]
    rows = []
    for name, case in CASES.items():
        functions = variants(case)
        for function in functions.values():
            assert_fused(function)
        timings = timing.measure(functions)
        base = timings["float32"]
        rows.append(
            [name, base, *(f"{timings[o].median / base.median:.2f}" if o in timings else "" for o in others)]
        )
    timing.show(
        "Forward and backward: time over that of contiguous float32", ["op", "float32", *others], rows
    )


if __name__ == "__main__":
    main()
