"""Launching the Triton kernels of reductions, in the interpreter. tests/gpu runs the same class on a GPU."""

import pytest
import torch
from torch.testing import assert_close

import gradsmith as gs
from gradsmith.frameworks.torch.fused import steps
from gradsmith.kernels.gpu import grid, rows
from gradsmith.kernels.gpu.pooling import LONGEST_SPAN
from tests.frameworks.torch.test_gpu import miscompile, one_warning
from tests.kernels.gpu.examples import normalised
from tests.kernels.gpu.interpreter import interpreted


def in_torch(kind, x, axis, group=None):
    if group is None:
        return getattr(torch, kind)(x, axis, keepdim=True)
    return torch.cat([in_torch(kind, one, axis).expand(one.shape) for one in x.split(group, axis)], axis)


def in_gradsmith(kind, x, axis, group=None):
    return getattr(gs, kind)(x, axis, group=group)


def check(op, reference, *inputs):
    """Against autograd in float64. Returns the result and the gradients."""
    wide = [one.detach().double().requires_grad_() for one in inputs]
    y, expected = op(*(one.requires_grad_() for one in inputs)), reference(*wide)
    dy = inputs[0].detach().cos().to(y)
    actual = y, *torch.autograd.grad(y, inputs, dy)
    for found, wanted in zip(
        actual, (expected, *torch.autograd.grad(expected, wide, dy.double())), strict=True
    ):
        tolerance = torch.finfo(found.dtype).eps + 1e-5
        assert_close(found.double(), wanted, rtol=tolerance, atol=1e-5 * wanted.abs().max().item())
    return actual


def check_normalised(x, weight, axis=-1, group=None):
    return check(
        normalised(axis, group),
        lambda x, weight: x * weight * (in_torch("mean", x * x, axis, group) + 1e-6).rsqrt(),
        x,
        weight,
    )


def fresh_op(*kinds):
    """Several reductions, each of which reads the ones before it. Returns the op and its reference."""

    def chain(reduce, x):
        for kind in kinds:
            x = x - reduce(kind[0], x * x, *kind[1:]) * x / 8
        return x

    return gs.op(lambda x: chain(in_gradsmith, x)), lambda x: chain(in_torch, x)


class TestRows:
    device = "cpu"
    watching = staticmethod(interpreted)

    @pytest.fixture(autouse=True)
    def log(self):
        with self.watching() as log:
            yield log
        assert log.started

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device, dtype)

    @pytest.mark.parametrize(
        ("shape", "weight", "axis", "group"),
        [
            ((300, 3), (3,), -1, None),
            ((3, LONGEST_SPAN), (1,), -1, None),
            ((2, 5, 100), (5, 1), -1, None),
            ((4, 5, 100), (5, 100), -1, None),
            ((40, 6, 5), (6, 1), (1, 2), None),
            ((3, 1100), (1100,), -1, 32),
            ((2, 3, 500), (2, 1, 1), -1, 48),
            ((5, 20), (5, 20), -1, 48),
        ],
    )
    def test_rows_and_groups_take_one_kernel_each_way(self, shape, weight, axis, group, log, monkeypatch):
        for name in ("expand", "reduce"):
            monkeypatch.setattr(steps.Steps, name, lambda *args: pytest.fail("a copy or a full-size sum"))
        check_normalised(self.normal(*shape), self.normal(*weight), axis, group)
        assert len(log.started) == 2

    def test_the_channels_of_channels_last_are_a_row(self, log):
        x = self.normal(2, 16, 5, 3, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        y, dx, _ = check_normalised(x, self.normal(16, 1, 1, dtype=torch.bfloat16), axis=1)
        assert y.stride() == dx.stride() == x.stride()
        assert len(log.started) == 2

    def test_a_program_may_sum_down_several_tiles(self, monkeypatch):
        monkeypatch.setattr(rows, "_ENOUGH_PROGRAMS", 2)
        x, weight, shift = self.normal(27, 200), self.normal(200), self.normal(1)
        check(
            gs.op(lambda x, weight, shift: gs.amax(x + shift) * weight),
            lambda x, weight, shift: (x + shift).amax(-1, keepdim=True) * weight,
            *(x, weight, shift),
        )

    def test_groups_and_their_row_share_a_kernel(self, log):
        check(*fresh_op(("amax", -1, 16), ("mean", -1), ("sum", -1, 4)), self.normal(7, 70))
        assert len(log.started) == 2

    @pytest.mark.parametrize(
        "kinds",
        [
            [("mean", -1, 5), ("amax", -1, 16)],
            [("amax", -1), ("mean", (1, 2))],
            [("amax", -1, 8), ("mean", (0, 2))],
        ],
        ids=["groups that overlap", "two kinds of row", "a statistic of groups"],
    )
    def test_runs_that_fit_no_single_tile_take_a_pass_each(self, kinds):
        check(*fresh_op(*kinds), self.normal(3, 4, 40))

    @pytest.mark.parametrize(
        ("shape", "axis"),
        [((LONGEST_SPAN + 5,), 0), ((3, 4, 70), (0, 2)), ((70, 40), 0), ((50, 3, 2), (0, 2))],
    )
    def test_statistics_share_one_earlier_pass(self, shape, axis, log):
        x = -self.normal(*shape).abs()
        op = gs.op(lambda x: (gs.amax(x, axis), gs.sum(x, axis)))
        for kind, result in zip(("amax", "sum"), op(x), strict=True):
            assert torch.equal(result, in_torch(kind, x.double(), axis).float().expand(shape))
        assert len(log.started) == 2
        x.view(-1)[5] = torch.nan
        assert torch.equal(op(x)[0].isnan(), x.amax(axis, keepdim=True).isnan().expand(shape))

    @pytest.mark.parametrize(("axis", "group"), [(-1, None), (-1, 32), (-1, 48), (0, None)])
    def test_backward_sees_the_bits_of_forwards_sum(self, axis, group):
        """Backward has other reductions and a gradient sum, so it has other tiles where it may."""
        op = gs.op(lambda x, weight: gs.sum(x, axis, group=group))
        op.grad(lambda dy, x, weight: (gs.sum(x, axis, group=group), dy * gs.amax(x, 0) * gs.amax(x, -1)))
        x, weight = (self.normal(*one, dtype=torch.float64).requires_grad_() for one in ((20, 100), (100,)))
        y = op(x, weight)
        assert torch.equal(torch.autograd.grad(y.sum(), (x, weight))[0], y)

    def test_a_row_is_added_in_pairs(self):
        x = self.normal(3, 256, dtype=torch.float64)
        expected = x
        while expected.shape[1] > 1:
            expected = expected[:, 0::2] + expected[:, 1::2]
        assert torch.equal(gs.op(lambda x: gs.sum(x))(x), expected.expand(x.shape))

    def test_sizes_near_each_other_compile_nothing(self, log):
        op, reference = fresh_op(("mean", -1))
        for shape in ((2, 33), (50, 40), (3, 63)):
            check(op, reference, self.normal(*shape))
        assert len(log.loaded) == 2

    def test_wide_indexes_give_the_same_answer(self, log, monkeypatch):
        monkeypatch.setattr(grid, "NARROW_INDEX_LIMIT", 0)
        check_normalised(self.normal(9, 50), self.normal(50), group=12)
        assert {kernel.key.indexes for kernel in log.started} == {"int64"}


@pytest.mark.parametrize(
    ("axis", "right", "wrong"),
    [
        (-1, "columns.to(FLOAT)", "(columns + 1).to(FLOAT)"),
        (-1, "bits ^ top, bits)", "bits, bits)"),
        (0, "span >> level > 1", "span >> level > 2"),
        (0, "value != value, top", "value != value, -top"),
    ],
    ids=["count", "order of negatives", "unfinished sum", "dropped NaN"],
)
def test_a_wrong_reduction_never_sees_the_data_and_explain_says_so(axis, right, wrong, monkeypatch):
    miscompile(monkeypatch, right, wrong)
    op, x = gs.op(lambda x: gs.mean(x, axis) + gs.amax(-x, axis)), torch.arange(8.0).view(2, 4)
    with interpreted(may_go_portable=True):
        with one_warning("portable path"):
            y = op(x)
        assert "portable, because" in op.explain(x)
    assert torch.equal(y, (x.mean(axis, keepdim=True) - x.amin(axis, keepdim=True)).expand(x.shape))


@pytest.mark.parametrize(
    ("shape", "kind", "reason"),
    [
        ((6, 4), ("amax", 0, 2), "groups do not lie along the axis that is fastest"),
        ((2, 3, 4), ("mean", 1), "axes that a reduction keeps are not next to each other"),
        ((LONGEST_SPAN + 9,), ("amax", 0, LONGEST_SPAN + 1), "groups are longer than 16,384"),
    ],
)
def test_explain_says_why_a_reduction_stays_portable(shape, kind, reason):
    (op, reference), x = fresh_op(kind), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with interpreted(may_go_portable=True):
        check(op, reference, x)
        assert reason in op.explain(x)
