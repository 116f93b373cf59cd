"""Reductions, against NumPy for values and finite differences for gradients."""

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, f32

KINDS = ("sum", "mean", "amax", "amin")


def in_numpy(kind, x, axis, group):
    reduce = getattr(np, kind)
    if group is None:
        return reduce(x, axis, keepdims=True)
    pieces = np.split(x, range(group, x.shape[axis], group), axis)
    return np.concatenate(
        [np.broadcast_to(reduce(one, axis, keepdims=True), one.shape) for one in pieces], axis
    )


def in_gradsmith(kind, x, axis, group):
    return getattr(gs, kind)(x, axis, group=group)


def random_chain(random, rank, *, with_odd_groups):
    """A function of (reduce, tanh, x, w) with three reductions that feed each other."""

    def runs():
        axis = [-1, -1, 0, None, rank - 1, tuple(range(1, rank)) or 0][random.integers(6)]
        may_group = axis in (-1, rank - 1) or (with_odd_groups and axis == 0)
        return axis, int(random.choice([2, 5, 16, 32])) if may_group and random.random() < 0.5 else None

    steps = [(KINDS[random.integers(4)], *runs(), random.random() < 0.3) for _ in range(3)]

    def chain(reduce, tanh, x, w):
        value = x * w
        for kind, axis, group, is_bare in steps:
            statistic = reduce(kind, value, axis, group)
            value = tanh(statistic / 8) if is_bare else value * 0.75 + tanh(statistic / 8) * x
        return value

    return chain


# Rows on both sides of the vector boundaries, and long enough for several blocks.
SHAPES = [(3, 15), (2, 3, 17), (5, 32), (4, 33), (70,), (2, 1, 7), (3, 700), (40, 31)]


def chain_and_arrays(seed, *, with_odd_groups):
    random, shape = np.random.default_rng(seed), SHAPES[seed % len(SHAPES)]
    chain = random_chain(random, len(shape), with_odd_groups=with_odd_groups)
    own = [shape[-1:], (), (shape[0], *[1] * (len(shape) - 1)), shape][random.integers(4)]
    arrays = random.normal(size=shape), random.uniform(0.5, 1.5, own), random.normal(size=shape)
    return chain, gs.op(lambda x, w: chain(in_gradsmith, gs.tanh, x, w)), arrays


def by_differences(chain, x, w, dx, dw):
    ahead, behind = (chain(in_numpy, np.tanh, x + h * dx, w + h * dw) for h in (1e-7, -1e-7))
    return np.broadcast_to((ahead - behind) / 2e-7, x.shape)


@pytest.mark.needs("reductions", "float64")
@pytest.mark.parametrize("seed", range(len(SHAPES)))
def test_a_random_chain(backend, seed):
    chain, op, (x, w, dy) = chain_and_arrays(seed, with_odd_groups="kernels" not in backend.name)
    value, (dx, dw) = backend.run(op, x, w, dy=dy)
    assert_close(value, np.broadcast_to(chain(in_numpy, np.tanh, x, w), x.shape), 1e-9, 1e-12)
    random = np.random.default_rng(0)
    for along_x, along_w in ((random.normal(size=x.shape), 0), (0, random.normal(size=w.shape))):
        terms = dy * by_differences(chain, x, w, along_x, along_w)
        actual = (dx * along_x).sum() + (dw.reshape(w.shape) * along_w).sum()
        assert abs(actual - terms.sum()) <= 1e-6 * np.abs(terms).sum() + 1e-7


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.needs("forward_mode")
@pytest.mark.parametrize("seed", range(len(SHAPES)))
def test_a_random_chain_in_forward_mode(backend, seed):
    chain, op, (x, w, along_x) = chain_and_arrays(seed, with_odd_groups=True)
    along_w = np.cos(7 * w)
    assert_close(
        backend.tangent(op, (x, w), (along_x, along_w)),
        by_differences(chain, x, w, along_x, along_w),
        1e-5,
        1e-6,
    )


@gs.op
def weighted(x):
    return x


@weighted.grad
def _(dy, x):
    return gs.sum(dy) * x


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.needs("forward_mode")
def test_forward_mode_transposes_a_rule_that_is_not_symmetric(backend):
    x, along = np.array([1.0, 2, 4]), np.array([1.0, 10, 100])
    assert_equal(backend.tangent(weighted, (x,), (along,)), [421] * 3)


@gs.op
def statistics(x):
    return gs.sum(x) + gs.sum(x, None) + gs.mean(x, 0)


@gs.op
def recomputed(x):
    return statistics(x)


@recomputed.grad
def _(dy, x):
    return gs.where(gs.exp(gs.sin(dy)) > 0, statistics(x), 0)


@pytest.mark.needs("reductions", "rounds_each_step", "float64")
def test_backward_sees_the_statistics_of_forward_to_the_bit(backend):
    value, (dx,) = backend.run(recomputed, np.random.default_rng(0).normal(size=(70, 1001)))
    assert_equal(dx, value)


@gs.op
def reduced(x, *, kind, axis=-1, group=None):
    return getattr(gs, kind)(x, axis, group=group)


@pytest.mark.needs("reductions")
@pytest.mark.parametrize(("kind", "sign"), [("amax", 1), ("amin", -1)])
@pytest.mark.parametrize("axis", [-1, 0])
def test_ties_share_the_gradient_and_nan_spreads(backend, kind, sign, axis):
    turned = np.transpose if axis == 0 else np.asarray
    x = turned(f32([[3, 1, 3, -np.inf], [1, np.nan, 2, np.inf], [-5, -7, -6, -8]]) * sign).copy()
    value, (dx,) = backend.run(reduced, x, kind=kind, axis=axis)
    assert_equal(turned(value), f32([[3], [np.nan], [-5]]).repeat(4, 1) * sign)
    assert_equal(turned(dx), [[2, 0, 2, 0], [0, 4, 0, 0], [4, 0, 0, 0]])


@pytest.mark.needs("reductions")
def test_a_short_last_group(backend, dtype):
    value, (dx,) = backend.run(reduced, np.array([[-1, -3, -2, -6, -8]] * 2, dtype), kind="mean", group=2)
    assert value.dtype == dx.dtype == dtype
    assert_equal(value, [[-2, -2, -4, -4, -8]] * 2)
    assert_equal(dx, np.ones((2, 5)))


@pytest.mark.needs("reductions", "eager")
def test_a_group_that_is_longer_than_its_axis_costs_no_memory(backend):
    value = reduced(backend.tensor(f32([[1, 3, 2]])), kind="amax", group=2**40)
    assert_equal(backend.array(value), [[3, 3, 3]])


@pytest.mark.needs("reductions")
@pytest.mark.parametrize(("shape", "group"), [((0, 3), 2), ((3, 0), None)])
def test_an_empty_tensor(backend, shape, group):
    value, (dx,) = backend.run(reduced, np.ones(shape, np.float32), kind="amax", group=group)
    assert value.shape == dx.shape == shape


@gs.op
def scaled_by_total(x, w):
    return x * gs.sum(w) + gs.sum(w, 0)


@pytest.mark.needs("reductions", "fixed_sizes")
def test_axis_counts_in_the_shape_of_the_reduced_value(backend):
    x = f32([[1, 2, 3], [4, 5, 6]])
    value, (_, dw) = backend.run(scaled_by_total, x, f32([1, 2, 4]))
    assert_equal(value, x * 7 + 7)
    assert_equal(dw, [21 + 6] * 3)
    value, (_, dw) = backend.run(scaled_by_total, x, f32([[1], [2]]))
    assert_equal(value, x * [[1], [2]] + 3)
    assert_equal(dw, [[6 + 6], [15 + 6]])


@gs.op
def safe_norm(x):
    total = gs.sum(x * x)
    return gs.where(total > 0, gs.sqrt(total) + gs.mean(gs.log(abs(x))) * 0, 0)


@pytest.mark.needs("reductions")
def test_a_branch_not_taken_leaks_nothing_through_a_sum(backend):
    _, (dx,) = backend.run(safe_norm, f32([[0, 0], [3, 4]]))
    assert_close(dx, [[0, 0], [1.2, 1.6]])


@gs.op
def clipped_by_norm(x):
    return x


@clipped_by_norm.grad
def _(dy, x):
    return dy / gs.maximum(gs.sqrt(gs.sum(dy * dy)), 1)


@gs.op
def with_clipped_scale(x):
    return gs.stop_gradient(x) * gs.ops.clip_grad(gs.sum(x), limit=1.0)


@pytest.mark.needs("reductions")
def test_rules_and_reductions_together(backend):
    x = f32([[3, 4], [0.25, 0.5]])
    assert_close(backend.run(clipped_by_norm, x, dy=x).gradients[0], [[0.6, 0.8], [0.25, 0.5]])
    # The rule sees the gradient of the whole row's sum, and not each element's share of it.
    assert_close(backend.run(with_clipped_scale, x).gradients[0], [[1, 1], [0.75, 0.75]])


@gs.op
def squared_total(x):
    return gs.sum(x) ** 2 * x


@pytest.mark.needs("reductions", "second_order")
def test_a_second_derivative(backend):
    """The results add up to s^3, whose gradient adds up to 3 n s^2."""
    assert_equal(backend.second_derivative(squared_total, f32([1, 2, 4])), [6 * 3 * 7] * 3)


@pytest.mark.needs("eager")
def test_bad_axes_and_groups(backend):
    x = backend.tensor(np.ones((2, 3), np.float32))
    for message, options in {
        r"`reduced` takes `sum` over `axis=2` of a value with 2 axes": {"axis": 2},
        r"`reduced` calls `gs.sum` with `group=0`": {"group": 0},
        r"`reduced` calls `gs.sum` with `group=<traced value>`": {"group": 2.0},
        r"`reduced` calls `gs.sum` with a group and `axis=None`": {"group": 2, "axis": None},
        r"`reduced` calls `gs.sum` with `axis='rows'`": {"axis": "rows"},
    }.items():
        with pytest.raises(gs.GradsmithError, match=message):
            reduced(x, kind="sum", **options)
