"""Whole kernels for processors other than this one."""

import pytest
import torch

import gradsmith as gs
from gradsmith.kernels.cpu import kernel, target
from tests.conformance import test_random_ops
from tests.conformance.backends.torch import Torch, only
from tests.conformance.test_random_ops import _quiet_arithmetic  # noqa: F401
from tests.kernels.cpu.harness import AARCH64, AVX512, BASELINE, RUNNABLE


@pytest.mark.parametrize(
    "check",
    [
        test_random_ops.test_random_exact_ops_agree_exactly,
        test_random_ops.test_random_composite_ops_agree_with_float64,
    ],
)
def test_kernels_are_right_without_avx(check, monkeypatch):
    machines, load = set(), target.load
    plainest = list(RUNNABLE.values())[-1]
    monkeypatch.setattr(target, "host", lambda: plainest)
    monkeypatch.setattr(
        target, "load", lambda module, machine: machines.add(machine) or load(module, machine)
    )
    backend = Torch("kernels")
    backend.random_ops = len(backend.sizes)
    check(backend)
    assert machines == {plainest}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_kernels_need_no_outside_symbol_on_any_target(dtype, monkeypatch):
    """Between them, the two kernels have every kind of operand."""

    @gs.op
    def everything(x, runs, tiled, scalar, flipped, *, k=1.0):
        smooth = gs.erfc(runs) * gs.sin(x) + gs.log1p(tiled) ** k + gs.round(x / scalar) % 3
        return smooth + gs.ops.sign_ste(flipped)

    built, build = [], kernel.build
    monkeypatch.setattr(kernel, "build", lambda *job: built.append(job[:2]) or build(*job))
    shapes = [(3, 40), (3, 1), (40,), (), (3, 40)]
    with only("kernels"):
        everything(*(torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes)).sum().backward()
    assert len(built) == 2
    for machine in (BASELINE, AVX512, AARCH64):
        for graph, signature in built:
            assert (
                target.undefined_symbols(target.emit_object(build(graph, signature, machine), machine))
                == set()
            )


def test_a_remainder_never_relies_on_an_infinite_divisor(monkeypatch):
    """Metal leaves fmod(a, inf) undefined, and gives NaN."""
    exact = torch.fmod
    monkeypatch.setattr(torch, "fmod", lambda a, b: torch.where(b.isinf(), torch.nan, exact(a, b)))
    a, b = (
        torch.tensor([0.25, 7, 3e38, 5, torch.inf]),
        torch.tensor([1, 2.0**40, 2.0**-100, torch.inf, torch.inf]),
    )
    with gs.config(kernels=False):
        y = gs.op(lambda a, b: a % b)(a, b)
    assert y[:4].tolist() == [0.25, 7, 0, 5]
    assert y[4].isnan()
