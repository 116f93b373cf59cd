"""Kernels share torch's own threads, and their frames fit each platform's stack."""

import ctypes
import threading

import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch.fused import threads
from tests.conformance.backends.torch import only
from tests.frameworks.torch.nodes import both_ways

pytestmark = both_ways


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_runtime_is_the_one_that_torch_drives(set_threads):
    for count in (1, 2):
        set_threads(count)
        assert threads.runtime().omp_get_max_threads() == count


def test_forward_and_backward_of_a_large_op_run_on_several_threads(set_threads, monkeypatch):
    """Each thread of a kernel starts by asking for its number."""
    pool, asked = threads.pool(), {}
    Question = ctypes.CFUNCTYPE(ctypes.c_int)

    @Question
    def thread_number():
        asked[threading.get_native_id()] = number = Question(pool.thread_number)()
        return number

    spied = pool._replace(thread_number=ctypes.cast(thread_number, ctypes.c_void_p).value)
    monkeypatch.setattr(threads, "pool", lambda: spied)
    set_threads(2)
    x = torch.arange(-100_000.0, 100_000).requires_grad_()
    with only("kernels"):
        y = gs.op(lambda x: 3 * abs(x))(x)
        assert sorted(asked.values()) == [0, 1]
        asked.clear()
        y.sum().backward()
        assert sorted(asked.values()) == [0, 1]
    assert torch.equal(y, 3 * x.abs())
    assert torch.equal(x.grad, 3 * x.sign())


@pytest.mark.parametrize("size", [5, 100_000])
def test_a_kernel_that_spills_more_than_a_page(size, set_threads):
    """On Windows, such a function first calls `__chkstk`."""

    def logistic(x, a):
        for _ in range(40):
            x = a * x * (1 - x)
        return x

    set_threads(2)
    x = torch.linspace(0.1, 0.9, size, dtype=torch.float64, requires_grad=True)
    a = torch.full_like(x, 2.9, requires_grad=True)
    with only("kernels"):
        actual = torch.autograd.grad(gs.op(logistic)(x, a).sum(), (x, a))
    torch.testing.assert_close(actual, torch.autograd.grad(logistic(x, a).sum(), (x, a)))
