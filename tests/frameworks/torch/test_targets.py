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
