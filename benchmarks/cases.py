"""The benchmark's ops, their inputs, and the nearest built-in of each."""

import ctypes
import platform
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional

from benchmarks.hand_written import BOUND, QMAX, QMIN
from gradsmith import ops
from gradsmith.frameworks.torch import portable

SHAPES = {"1K": (1, 16, 8, 8), "64K": (4, 64, 16, 16), "1M": (16, 64, 32, 32), "16M": (64, 64, 64, 64)}


class Case(NamedTuple):
    ours: Callable
    built_in_name: str
    built_in: Callable
    second_input: str | None = None  # "channels" or "full"
    is_same: bool = False  # whether the built-in computes the same thing


def _fake_quantise(x, scale):
    zero = torch.zeros(len(scale), device=x.device)
    return torch._fake_quantize_learnable_per_channel_affine(
        x, scale.view(-1), zero, 1, int(QMIN), int(QMAX), 1.0
    )


def _prelu(x, weight):
    return functional.prelu(x, weight.view(-1))


CASES = {
    "sign_ste": Case(ops.sign_ste, "relu", torch.relu),
    "lower_bound": Case(lambda x: ops.lower_bound(x, BOUND), "relu", torch.relu),
    "rbf": Case(ops.rbf, "elu", functional.elu),
    "prelu": Case(ops.prelu, "prelu", _prelu, "channels", is_same=True),
    "lsq": Case(
        lambda x, scale: ops.lsq(x, scale, qmin=QMIN, qmax=QMAX), "fake-quantise", _fake_quantise, "channels"
    ),
    "mish": Case(ops.mish, "mish", functional.mish, is_same=True),
    "snake": Case(ops.snake, "prelu", _prelu, "channels"),
    "swiglu": Case(
        ops.swiglu, "silu * up", lambda gate, up: functional.silu(gate) * up, "full", is_same=True
    ),
    "spike_atan": Case(ops.spike_atan, "relu", torch.relu),
}


def make_inputs(case, shape, device="cpu"):
    """The inputs, which require grad, and `dy`."""
    random = torch.Generator().manual_seed(0)
    x, dy, full = (torch.randn(shape, generator=random) for _ in range(3))
    # Powers of two, so that contenders that multiply by the reciprocal round alike.
    channels = 0.5 ** torch.randint(1, 4, (shape[1], 1, 1), generator=random)
    inputs = [x, *{None: [], "channels": [channels], "full": [full]}[case.second_input]]
    return [tensor.to(device).requires_grad_() for tensor in inputs], dy.to(device)


def both_ways(function, inputs, dy):
    """A function that runs forward and backward, and returns the value and the gradients."""

    def run():
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, dy)

    return run


def assert_fused(function):
    """A figure for the portable path must not pass for the kernels'."""
    function()  # A new GPU kernel is compared with that path.
    with patch.object(portable, "evaluate", side_effect=AssertionError("an op took the portable path")):
        function()


def reuse_memory():
    """Stops glibc from handing freed tensors back to the system.

    Otherwise page faults are most of the time for large tensors, and most of all for contenders with many
    temporaries.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mapped_blocks = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(most_mapped_blocks, 0)
