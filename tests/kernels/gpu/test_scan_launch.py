"""Launching the Triton kernels of scans, in the interpreter. tests/gpu runs the same class on a GPU.

The data are small integers, so every sum is exact in any order.
"""

import math

import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch.fused import steps
from gradsmith.kernels.gpu import grid
from tests.frameworks.torch.test_gpu import miscompile, names, one_warning
from tests.kernels.gpu.interpreter import interpreted


def step(x, gain, v, u):
    """Each state's next value reads the other, so the order of their updates matters."""
    return v * gain + x, u + x, v * gain


def fresh_scan():
    @gs.scan
    def swapping(x, gain, v=gs.State(0.0), u=gs.State(1.0)):
        return step(x, gain, v, u)

    return swapping


SCAN = fresh_scan()


def check(scan, x, gain, v, axis):
    """Against a loop that autograd differentiates. Returns the result and the gradient of `x`."""

    def looped(x, gain, v):
        results, u = [], 1.0
        gains = torch.as_tensor(gain).to(x).expand(x.shape)
        for now, own in zip(x.unbind(axis), gains.unbind(axis), strict=True):
            result, v, u = step(now, own, v, u)
            results.append(result)
        return torch.stack(results, axis), v

    def outcome(function, *inputs):
        tensors = [one.requires_grad_() for one in inputs if torch.is_tensor(one)]
        y, last, *_ = function(*inputs)
        dys = x.detach().neg().to(y), torch.empty_like(last).copy_(x.detach().select(axis, 0))
        return y, last, *torch.autograd.grad((y, last), tensors, dys)

    expected = outcome(
        looped, *(one.detach().double() if torch.is_tensor(one) else one for one in (x, gain, v))
    )
    actual = outcome(lambda *inputs: scan(*inputs, axis=axis, return_state=True), x, gain, v)
    for found, wanted in zip(actual, expected, strict=True):
        assert torch.equal(found, wanted.to(found.dtype))
    return actual[0], actual[2]


class TestScans:
    device = "cpu"
    watching = staticmethod(interpreted)

    @pytest.fixture(autouse=True)
    def log(self):
        with self.watching() as log:
            yield log
        assert log.started

    def integers(self, *shape, dtype=torch.float32):
        random = torch.Generator().manual_seed(sum(shape))
        return torch.randint(-2, 3, shape, generator=random).to(self.device, dtype)

    @pytest.mark.parametrize(
        ("dtype", "layout"), [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)]
    )
    def test_any_time_axis_takes_one_kernel_each_way(self, dtype, layout, log, monkeypatch):
        copied, expand = [], steps.Steps.expand
        monkeypatch.setattr(steps.Steps, "expand", lambda *args: copied.append(args[1]) or expand(*args))
        monkeypatch.setattr(steps.Steps, "reduce", lambda *args: pytest.fail("a full-size sum"))
        x = self.integers(4, 16, 5, 4, dtype=dtype).contiguous(memory_format=layout)
        for axis in (0, 2, 3):
            y, dx = check(SCAN, x, self.integers(16, 1, 1), self.integers(1), axis)
            assert y.stride() == dx.stride() == x.stride()
        assert len(log.started) == 3 * 2
        # torch hands back the gradient of a last state in a layout of its own.
        assert all(math.prod(copy.target.shape) < x.numel() for copy in copied)

    def test_a_gain_and_a_first_state_in_every_shape(self):
        x = self.integers(3, 7, 40)
        for gain, v in (((3, 7, 40), (7, 40)), ((7, 40), (7, 1)), ((7, 1), (40,)), ((3, 1, 1), (1,))):
            check(SCAN, x, self.integers(*gain), self.integers(*v), 0)

    def test_halves_beside_float64(self):
        x, gain = self.integers(3, 20, dtype=torch.float16), self.integers(20, dtype=torch.float64)
        check(SCAN, x, gain, self.integers(20, dtype=torch.bfloat16), 0)

    def test_a_slice_that_starts_anywhere_is_realigned(self):
        data = self.integers(100)
        check(SCAN, data[1:97].view(2, 3, 16), data[3:19], data[5:37].view(2, 16), 1)

    def test_lengths_and_numbers_compile_nothing(self, log):
        scan = fresh_scan()
        for length, gain in ((2, 2.0), (3, -1.0), (16, 1.0)):
            check(scan, self.integers(length, 5), gain, 0.5, 0)
        assert len(log.loaded) == 2

    def test_a_single_step_keeps_the_sign_of_zero(self):
        zero = torch.tensor([[-0.0, 0.0]], device=self.device)
        assert SCAN(zero, 1.0, -0.0).signbit().tolist() == [[True, False]]

    def test_a_sum_over_time_loses_no_small_term(self):
        x = torch.tensor([[1.0], [2.0**30], [1.0], [-(2.0**30)], [1.0]], device=self.device)
        gain = torch.ones(1, device=self.device, requires_grad=True)
        y = gs.scan(lambda x, gain, v=gs.State(0.0): (x * gain, v))(x, gain)
        assert torch.autograd.grad(y.sum(), gain)[0].item() == 3

    def test_wide_indexes_give_the_same_answer(self, log, monkeypatch):
        monkeypatch.setattr(grid, "NARROW_INDEX_LIMIT", 0)
        check(fresh_scan(), self.integers(2, 3, 40), self.integers(40), self.integers(2, 1), 1)
        assert {kernel.key.indexes for kernel in log.started} == {"int64"}

    def test_explain_names_the_kernels(self):
        x = self.integers(3, 5)
        SCAN(x, 1.0)
        assert SCAN.explain(x, 1.0).endswith("plain CUDA tensors in eager mode")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("steps - 1 - turn", "turn"), ("total += ", "total = "), ("time * size", "turn * size")],
    ids=["direction", "sum over time", "history"],
)
def test_a_wrong_backward_never_sees_the_data(right, wrong, monkeypatch):
    miscompile(monkeypatch, right, wrong)
    scan = fresh_scan()
    x, gain = torch.ones(3, 2, requires_grad=True), torch.tensor([2.0, -1.0], requires_grad=True)
    with interpreted(may_go_portable=True) as log:
        with one_warning("`swapping_backward` differed"):
            scan(x, gain).sum().backward()
        assert "Backward is portable" in scan.explain(x, gain)
    # The results are x0, (1 + x0) gain + x1, and x1 gain + x2.
    assert (x.grad.tolist(), gain.grad.tolist()) == ([[3, 0], [3, 0], [1, 1]], [3, 3])
    assert names(log.started) == {"swapping_kernel"}
