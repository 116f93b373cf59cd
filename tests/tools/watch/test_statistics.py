import math

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.tools.watch import kernel
from gradsmith.tools.watch.statistics import BINS, as_data, summarise
from tests.tools.watch.models import Net, apply, assert_describes, data, only, watched


def figures_of(values):
    return summarise(values.ravel(), values.shape, str(values.dtype))


@pytest.mark.parametrize("size", [1, 7, 4096, 100_003])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-30, 0), (1e30, 0), (1e-3, 1000), (0, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_figures_match_long_double_arithmetic(size, scale, shift, dtype):
    values = (np.random.default_rng(0).normal(size=size) * scale + shift).astype(dtype)
    figures, exact = figures_of(values), values.astype(np.longdouble)
    assert figures.mean == pytest.approx(float(exact.mean()), rel=1e-5, abs=1e-6 * scale)
    assert figures.std == pytest.approx(float(exact.std()), rel=1e-5, abs=0)
    assert figures.norm == pytest.approx(float(np.sqrt((exact**2).sum())), rel=1e-5, abs=0)
    assert (figures.min, figures.max, sum(figures.histogram)) == (values.min(), values.max(), size)


@pytest.mark.parametrize("odd", [0, 9, -9, np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 70_001, -1])
def test_the_fused_kernel_agrees_with_numpy(odd, place, monkeypatch):
    real, ran = kernel.reduce_blocks, []
    monkeypatch.setattr(kernel, "reduce_blocks", lambda values: ran.append(1) or real(values))
    values = np.random.default_rng(0).normal(size=100_003).astype(np.float32).round(1)
    values[place] = odd
    with gs.config(kernels=False):
        expected = as_data(figures_of(values))
    assert not ran
    for name, value in as_data(figures_of(values)).items():
        assert value == expected[name] or value == pytest.approx(expected[name], rel=1e-5, abs=1e-6), name
    assert ran


def test_the_ends_of_float64_do_not_overflow():
    figures = figures_of(np.array([-1.7e308, 0, 1e308]))
    assert figures.mean == pytest.approx(-0.7e308 / 3)
    assert (figures.histogram[0], figures.histogram[-1]) == (1, 1)


def test_what_is_not_finite_is_counted_and_left_out():
    figures = figures_of(np.array([np.nan, 3, np.inf, 0, -np.inf, -4], np.float32))
    assert (figures.nonfinite, figures.zeros, figures.min, figures.max, figures.norm) == (3, 1, -4, 3, 5)
    assert math.isnan(figures_of(np.full(2, np.nan)).mean)


def test_a_histogram_is_exact_when_small_and_sees_every_channel_when_large():
    small = np.random.default_rng(0).normal(size=1000)
    assert figures_of(small).histogram == tuple(np.histogram(small, BINS)[0])
    channels = np.tile(np.arange(BINS, dtype=np.float32), 4096)
    assert figures_of(channels).histogram == pytest.approx([4096] * BINS, rel=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int64", "uint8", "bool"])
def test_every_dtype_is_read(dtype):
    x = torch.tensor([[1, 0], [1, 1]]).to(getattr(torch, dtype)).T
    model = apply(lambda x: x)
    with gs.watch(model) as run:
        model(x)
    assert run.calls[0].inputs["0"].dtype == dtype
    assert_describes(run.calls[0].inputs["0"], x)


def test_unusual_tensors_are_no_obstacle():
    model = apply(lambda *tensors: tensors)
    with gs.watch(model) as run:
        model(
            torch.empty(0, 3), torch.ones(2, device="meta"), torch.tensor([3 + 4j]), torch.eye(4).to_sparse()
        )
    empty, meta, complex_, sparse = run.calls[0].outputs.values()
    assert (empty.shape, meta.shape, complex_.norm, sparse.norm) == ((0, 3), (2,), 5, 2)
    assert str(run)
    assert run._repr_html_()


def test_a_write_through_data_is_seen():
    def forward(self, x):
        y = self.a(x)
        y.data.mul_(0)
        return self.b(y)

    run = watched(Net(forward, a=torch.nn.Linear(6, 2), b=torch.nn.Linear(2, 2)), data())
    assert (only(run, "a").outputs["0"].zeros, only(run, "b").inputs["0"].zeros) == (0, 10)
