"""Launching Triton kernels, in the interpreter. tests/gpu runs the same class on a GPU."""

import itertools

import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch.fused import steps
from gradsmith.kernels.gpu import grid
from tests.frameworks.torch import test_kernels
from tests.frameworks.torch.test_kernels import check_prelu, fresh_prelu
from tests.kernels.gpu.interpreter import interpreted


class TestLaunch:
    device = "cpu"
    watching = staticmethod(interpreted)

    @pytest.fixture(autouse=True)
    def log(self):
        with self.watching() as log:
            yield log
        assert log.started

    def integers(self, *shape, dtype=torch.float32):
        return test_kernels.integers(*shape, dtype=dtype).to(self.device)

    @pytest.mark.parametrize(
        ("dtype", "layout"), [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)]
    )
    def test_usual_layouts_take_one_kernel_each_way(self, dtype, layout, log, monkeypatch):
        for step in ("expand", "reduce"):
            monkeypatch.setattr(steps.Steps, step, lambda *args: pytest.fail("a copy or a full-size sum"))
        shape = (3, 16, 7, 9)
        x = self.integers(*shape, dtype=dtype).contiguous(memory_format=layout)
        per_axis = [[size if i == axis else 1 for i, size in enumerate(shape)] for axis in range(4)]
        for weight in [(1,), *per_axis]:
            y, dx, _ = check_prelu(gs.ops.prelu, x, self.integers(*weight), x.flip(0))
            assert y.stride() == dx.stride() == x.stride()
        assert len(log.started) == 2 * 5

    def test_sums_cover_every_shape_of_tile(self, log):
        runs = [(2, 3, 1000), (3, 3, 200), (7, 5, 130)]
        for shape in (*runs, (40, 100, 1), (130, 7, 2), (600, 3, 1)):
            x = self.integers(*shape)
            check_prelu(gs.ops.prelu, x, self.integers(shape[1], 1), x.flip(0))
        assert len(set(log.started[1::2])) == 6

    def test_other_layouts_give_the_same_answer(self):
        x = self.integers(4, 3, 5, 6)
        for view, weight in itertools.product((x[..., 1::2], x.transpose(0, 3)), ((0, 3), (2, 3))):
            shape = [size if axis in weight else 1 for axis, size in enumerate(view.shape)]
            dy = self.integers(*view.shape[::-1]).permute(3, 2, 1, 0)
            check_prelu(gs.ops.prelu, view, self.integers(*shape), dy)

    def test_a_slice_that_starts_anywhere_is_realigned(self):
        data, weights = self.integers(200), self.integers(40)
        for start in (0, 1, 3):
            x, weight = data[start : start + 64].view(4, 16), weights[start : start + 16]
            check_prelu(gs.ops.prelu, x, weight, weight.expand(4, 16))

    def test_two_vectors_on_different_axes_are_both_summed(self):
        x, a, b = (self.integers(*shape).requires_grad_() for shape in ((5, 40), (5, 1), (40,)))
        da, db = torch.autograd.grad(gs.op(lambda x, a, b: x * a * b)(x, a, b).sum(), (a, b))
        assert torch.equal(da, (x * b).sum(1, keepdim=True))
        assert torch.equal(db, (x * a).sum(0))

    def test_elements_past_the_end_add_nothing_to_a_sum(self):
        for shape in ((1,), (3, 1), (37,)):
            scale = torch.ones(shape, device=self.device, requires_grad=True)
            y = gs.op(lambda x, scale: scale / x)(torch.ones(3, 37, device=self.device), scale)
            assert torch.equal(torch.autograd.grad(y.sum(), scale)[0], scale * (111 // scale.numel()))

    @pytest.mark.parametrize("size", [1, 8, 13, 1024, 1025])
    def test_bits_are_those_of_the_portable_path(self, size):
        saved, x = [], self.integers(size).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = gs.ops.sign_ste(x)
        inside = (x.abs() <= 1).tolist()
        expected = sum(bit << place for place, bit in enumerate(inside)).to_bytes(-(-size // 8), "little")
        assert [bytes(bits.tolist()) for bits in saved] == [expected]
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == inside

    def test_options_and_sizes_compile_nothing(self, log):
        op = fresh_prelu()
        for step, size in enumerate((17, 1, 33, 2100)):
            x = torch.ones(size, device=self.device, requires_grad=True)
            op(x, 0.1 * step + 0.1, gain=step).backward(torch.ones_like(x))
            assert x.grad[-1] == step
            assert len(log.loaded) == 2

    def test_a_cpu_tensor_with_no_axes_goes_with_any_device(self, log):
        op, x = fresh_prelu(), torch.tensor([-2.0, 3.0], device=self.device)
        for slope in (0.25, 0.5):
            weight = torch.tensor(slope, requires_grad=True)
            y = op(x, weight, gain=torch.tensor(2))
            y.sum().backward()
            assert (y.tolist(), weight.grad.tolist()) == ([-4 * slope, 6], -4)
        assert len(log.started) == 4

    def test_a_gradient_is_rounded_once_from_float64(self):
        for dtype, step in ((torch.float16, 2.0**-10), (torch.bfloat16, 2.0**-7)):
            for shape in ((2,), (1,)):
                a = torch.ones(shape, dtype=dtype, device=self.device, requires_grad=True)
                b = torch.tensor([1 + step / 2 + 2.0**-40, 0], dtype=torch.float64, device=self.device)
                gs.op(lambda b, a: a * b)(b, a).sum().backward()
                assert a.grad[0].item() == 1 + step

    def test_wide_indexes_give_the_same_answer(self, log, monkeypatch):
        monkeypatch.setattr(grid, "NARROW_INDEX_LIMIT", 0)
        op = gs.op(lambda x, weight: gs.ops.prelu(x, weight))
        for weight in ((1,), (3, 1), (40,)):
            check_prelu(op, self.integers(2, 3, 40), self.integers(*weight), self.integers(2, 3, 40))
        x = self.integers(2100).requires_grad_()
        assert torch.equal(torch.autograd.grad(gs.ops.sign_ste(x).sum(), x)[0].bool(), x.abs() <= 1)
        assert {kernel.text.parameters[-1].dtype for kernel in log.started} == {"int64"}

    def test_sums_are_repeatable_and_accurate(self):
        x = torch.rand(20_000, generator=torch.Generator().manual_seed(0)).to(self.device)
        scale = torch.ones(1, device=self.device, requires_grad=True)
        y = gs.op(lambda x, scale: x * scale)(x, scale).sum()
        (total,) = {torch.autograd.grad(y, scale, retain_graph=True)[0].item() for _ in range(3)}
        assert total == pytest.approx(x.double().sum().item(), rel=3e-7)

    def test_vjp_and_explain(self):
        x = torch.tensor([-2.0, 0.5], device=self.device)
        assert gs.ops.sign_ste.vjp(3.0, x)[0].tolist() == [0, 3]
        assert "fused Triton kernels" in gs.ops.sign_ste.explain(x)

    def test_a_freed_storage_is_refused(self):
        x = torch.ones(100, device=self.device)
        gs.ops.rbf(x)
        x.untyped_storage().resize_(16)
        with pytest.raises(gs.GradsmithError, match="larger than its storage"):
            gs.ops.rbf(x)

    def test_the_probe_leaves_the_generator_alone(self, log):
        torch.manual_seed(0)
        expected = torch.rand(3, device=self.device)
        torch.manual_seed(0)
        fresh_prelu()(self.integers(5), 0.5)
        assert log.loaded
        assert torch.equal(torch.rand(3, device=self.device), expected)
