"""When a Triton kernel must not run, and what happens then."""

import sys
from contextlib import contextmanager

import pytest
import torch
import triton

import gradsmith as gs
from gradsmith.frameworks.torch.fused import gpu_probe
from gradsmith.kernels import gpu
from gradsmith.kernels.gpu import kernel, text
from tests.frameworks.torch.test_kernels import check_prelu, fresh_prelu, integers
from tests.kernels.gpu.interpreter import interpreted


@pytest.fixture
def log():
    with interpreted(may_go_portable=True) as log:
        yield log


@contextmanager
def one_warning(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1


def train(op):
    """Checks the answers, in two shapes that need different kernels."""
    for size in (40, 48):
        check_prelu(op, integers(3, size), integers(3, 1), integers(3, size).flip(0))


def miscompile(monkeypatch, right, wrong):
    write = text.write

    def altered(*arguments):
        written = write(*arguments)
        return written._replace(module=written.module.replace(right, wrong))

    monkeypatch.setattr(text, "write", altered)


def names(kernels):
    return {one.text.name for one in kernels}


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("row = down *", "row = 0 * down *"),
        ("(column < columns)[None, :]", "(column < columns - 1)[None, :]"),
        ("tl.where(inside, ", "tl.where(inside & (index % 7 > 0), "),
    ],
)
def test_a_wrong_backward_warns_once_and_never_sees_the_data(right, wrong, log, monkeypatch):
    miscompile(monkeypatch, right, wrong)
    op = fresh_prelu()
    with one_warning("portable path.*`<lambda>_backward` differed"):
        train(op)
    assert names(log.started) == {"lambda__kernel"}
    assert "Backward is portable, because a kernel of" in op.explain(integers(3, 40), integers(3, 1))


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (lambda x: gs.ops.sign_ste(x), "1 << (index & 7)", "128 >> (index & 7)"),
        (lambda x: gs.ops.sign_ste(x), "x >= ", "x > "),
        (lambda x: -x, "x * -1.0", "0 - x"),
        (lambda x: x / 3, "libdevice.div_rn(x, tl.full((), 3.0, FLOAT))", "x * (1 / 3)"),
        (lambda x: gs.floor(x), "floor(x)", "floor(tl.where(tl.abs(x) < 1e-37, x * 0, x))"),
        (lambda x: gs.exp(x), "exp(x)", "exp(x * 1.001)"),
    ],
    ids=["bit order", "edge", "sign of zero", "approximate division", "flushed denormal", "inaccurate"],
)
def test_the_probe_catches_what_a_compiler_gets_wrong(function, right, wrong, log, monkeypatch):
    miscompile(monkeypatch, right, wrong)
    with one_warning("differed from the portable path"):
        gs.op(function)(torch.ones(3, requires_grad=True))
    assert not log.started


def test_a_compile_failure_warns_once_for_all_ops(log, monkeypatch):
    def fail(self):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(kernel.Kernel, "load", fail)
    op = fresh_prelu()
    with one_warning("portable path.*RuntimeError: Failed to find C compiler"):
        list(map(train, (op, fresh_prelu())))
    assert "portable, because Triton failed" in op.explain(integers(3, 40), integers(3, 1))


@pytest.mark.parametrize("problem", ["cannot be used here", "3.5.1 is older than 3.6"])
def test_without_a_usable_triton_ops_warn_once_and_go_portable(problem, log, monkeypatch):
    monkeypatch.setattr(gpu, "unavailable", gpu.unavailable.__wrapped__)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    monkeypatch.setitem(sys.modules, "triton", triton if "older" in problem else None)
    with one_warning(rf"(?s)portable path.*Triton {problem}.*\[gpu\]"):
        train(fresh_prelu())
    assert not log.loaded


def test_running_out_of_memory_is_not_held_against_a_kernel(log):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    op = fresh_prelu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_probe, "mismatch", fail)
        with pytest.raises(torch.OutOfMemoryError):
            train(op)
    train(op)
    assert len(log.started) == 4


def test_a_capture_postpones_new_kernels_and_keeps_old_ones(log, monkeypatch):
    old, new = fresh_prelu(), fresh_prelu()
    train(old)
    log.loaded.clear()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with one_warning("(?s)CUDA graph is being captured.*before the capture"):
        train(new)
    train(old)
    assert (len(log.loaded), len(log.started)) == (0, 8)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    train(new)
    assert (len(log.loaded), len(log.started)) == (4, 12)


def test_kernels_stay_off_in_a_backward_that_cannot_see_the_config(log):
    """On CUDA, backward runs on a thread of autograd's."""
    x = torch.ones(3, requires_grad=True)
    with gs.config(kernels=False):
        y = fresh_prelu()(x, 0.5)
    y.sum().backward()
    assert not log.loaded


def test_rocm_and_long_ops_go_portable_without_a_warning(log, monkeypatch):
    @gs.op
    def long(x):
        for _ in range(kernel.COST_LIMIT // 20):
            x = gs.sin(x)
        return x

    assert "too long for a kernel" in long.explain(torch.zeros(3))
    assert long(torch.zeros(3)).tolist() == [0, 0, 0]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "no kernels for ROCm" in fresh_prelu().explain(torch.zeros(3), 0.5)
    train(fresh_prelu())
    assert not log.loaded
