"""Random layers in `gs.diff`: replayed draws, and the comparison of spreads where those cannot be paired."""

import mindspore as ms
import pytest
import torch
from mindspore import ops
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from tests.tools.port.recorded import assert_clean, faulty, found
from tests.tools.watch.models import Net, apply, data


class Cell(ms.nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


def layer(given):
    return given if isinstance(given, nn.Module | ms.nn.Cell) else apply(given)


def compare(reference, port, shape=(4, 6, 5, 5)):
    torch.manual_seed(0)
    recording = gs.record(nn.Sequential(nn.Tanh(), layer(reference)), data(*shape))
    if isinstance(port, ms.nn.Cell):
        return gs.diff(recording, ms.nn.SequentialCell(Cell(gs.op(lambda x: gs.tanh(x))), port))
    return gs.diff(recording, nn.Sequential(nn.Tanh(), layer(port)))


def jitter(x):
    return x + torch.empty_like(x).uniform_(-0.5, 0.5)


@gs.op
def add_noise(x, *, width=1.0):
    return x + width * (gs.uniform() - 0.5)


@gs.op
def add_normal(x, *, size=0.3):
    return x + size * gs.normal()


def gaussian(x):
    return x + torch.normal(torch.zeros_like(x), 0.3)


def coin(x):
    return x * torch.bernoulli(torch.full_like(x, 0.7))


def tensor(number):
    return ms.Tensor(number, ms.float32)


# A reference, a right port, and a port whose range or rate is slightly off.
PAIRED = {
    "uniform": (jitter, lambda x: x + torch.rand(x.shape) - 0.5, lambda x: x + torch.rand_like(x) - 0.49),
    "mirrored": (jitter, lambda x: x + 0.5 - torch.rand_like(x), lambda x: x + 0.51 - torch.rand_like(x)),
    "an op": (jitter, add_noise, lambda x: add_noise(x, width=1.01)),
    "normal": (gaussian, lambda x: x + 0.3 * torch.randn_like(x), lambda x: x + 0.31 * torch.randn(x.shape)),
    "normal from uniform": (
        gaussian,
        lambda x: x + 0.3 * torch.special.ndtri(torch.rand_like(x)),
        lambda x: x + 0.3 * 12**0.5 * (torch.rand_like(x) - 0.5),
    ),
    "to gs.normal": (gaussian, add_normal, lambda x: add_normal(x, size=0.31)),
    "from gs.normal": (add_normal, gaussian, lambda x: x + 0.31 * torch.randn_like(x)),
    "MindSpore gs.normal": (gaussian, Cell(add_normal), Cell(lambda x: add_normal(x, size=0.29))),
    "dropout": (nn.Dropout(0.3), lambda x: x * (torch.rand_like(x) > 0.3) / 0.7, nn.Dropout(0.32)),
    "a selection": (
        lambda x: x[torch.rand_like(x) < 0.3],
        lambda x: x[torch.rand_like(x) > 0.7],
        lambda x: x[torch.rand_like(x) > 0.68],
    ),
    "the GPU's dropout": (nn.Dropout(0.3), lambda x: torch.native_dropout(x, 0.3, True)[0], coin),
    "Gumbel": (
        nn.functional.gumbel_softmax,
        lambda x: (x - (-torch.rand_like(x).log()).log()).softmax(-1),
        lambda x: (x - torch.rand_like(x).log()).softmax(-1),
    ),
    "MindSpore uniform": (
        jitter,
        Cell(lambda x: x + ops.uniform(x.shape, tensor(-0.5), tensor(0.5))),
        Cell(lambda x: x + ops.rand_like(x)),
    ),
    "MindSpore op": (jitter, Cell(add_noise), Cell(lambda x: add_noise(x, width=0.99))),
    "MindSpore normal": (
        gaussian,
        Cell(lambda x: x + ops.normal(x.shape, 0.0, 0.3)),
        Cell(lambda x: x + 0.29 * ops.randn_like(x)),
    ),
    "MindSpore Bernoulli": (
        coin,
        Cell(lambda x: x * ops.bernoulli(x, 0.7)),
        Cell(lambda x: x * ops.bernoulli(x, 0.66)),
    ),
    "MindSpore dropout": (nn.Dropout(0.3), ms.nn.Dropout(p=0.3), ms.nn.Dropout(p=0.31)),
    "MindSpore channels": (nn.Dropout2d(0.3), ms.nn.Dropout2d(0.3), ms.nn.Dropout2d(0.31)),
}


@pytest.mark.parametrize(("reference", "right", "wrong"), PAIRED.values(), ids=PAIRED)
def test_the_ports_own_range_or_rate_is_tested(reference, right, wrong):
    report = compare(reference, right)
    assert_clean(report)
    assert found(report, "note") == []
    assert found(compare(reference, wrong), "error") == [("forward", "1")]


@pytest.mark.parametrize(
    ("port", "codes"),
    [
        (gs.ops.round_ste, ["forward"]),
        (torch.round, ["forward", "input-grad"]),
        (lambda x: x * 1, ["forward"]),
        (lambda x: jitter(x).detach(), ["input-grad"]),
        (lambda x: x + torch.rand(7), ["raised"]),
        (Cell(lambda x: x + ops.uniform(x.shape, -0.5, 0.5)), ["raised"]),
    ],
)
def test_a_port_that_rounds_detaches_or_raises(port, codes):
    assert found(compare(jitter, port), "error") == [(code, "1") for code in codes]


def test_noise_that_only_the_port_has():
    assert faulty(compare(nn.Identity(), gaussian)) == ["1"]


def two_halves(x, low=-0.5, high=0.5):
    return x + low + (high - low) * torch.cat([torch.rand_like(half) for half in x.chunk(2)])


def poisson(rate):
    return lambda x: x * torch.poisson(torch.full_like(x, rate))


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (jitter, two_halves, lambda x: two_halves(x, 0, 1)),
        (jitter, two_halves, lambda x: two_halves(x, -1, 1)),
        (jitter, two_halves, lambda x: x + torch.rand(4, 6, 1, 1) - 0.5),
        (jitter, two_halves, lambda x: two_halves(x.detach()) + 0 * x),
        (
            jitter,
            lambda x: x + torch.rand(x.shape[::-1]).permute(3, 2, 1, 0) - 0.5,
            lambda x: x + torch.rand(600).view(x.shape),
        ),
        (poisson(2), poisson(2), poisson(3)),
        (poisson(2), poisson(2), lambda x: poisson(2)(x).detach()),
        (nn.RReLU(), nn.RReLU(), nn.RReLU(0.3, 0.5)),
    ],
)
def test_draws_that_cannot_be_paired_are_compared_by_their_spread(reference, right, wrong):
    report = compare(reference, right)
    assert_clean(report)
    assert found(report, "note") == [("unpaired-noise", "1")]
    assert faulty(compare(reference, wrong)) == ["1"]


@pytest.mark.parametrize("seed", range(8))
def test_rare_shared_noise_is_no_false_alarm(seed):
    def drop_path(x):
        return x * torch.poisson(torch.full((2, 1), 2.0)).clamp(max=1)

    torch.manual_seed(seed)
    assert_clean(gs.diff(gs.record(apply(drop_path), data(2, 6), seed=seed), apply(drop_path)))


def test_draws_follow_the_work_between_parent_and_child():
    def build(forward, **children):
        return Net(forward, a=nn.Linear(5, 5), **children)

    child = build(lambda self, x: jitter(self.drop(self.a(gaussian(x)))), drop=nn.Dropout(0.2))
    inline = build(lambda self, x: jitter(nn.functional.dropout(self.a(gaussian(x)), 0.2)))
    for reference, port in ((child, inline), (inline, child)):
        report = compare(reference, port)
        assert (report.ok, found(report, "note")) == (True, [])
    inline.function = lambda self, x: jitter(nn.functional.dropout(self.a(gaussian(x)), 0.21))
    assert faulty(compare(child, inline)) == ["1"]


def test_a_checkpoint_sees_its_first_noise_again():
    def noisy(x):
        return nn.functional.dropout(x).sin()

    def saving(x):
        return checkpoint(noisy, x, use_reentrant=False)

    for reference, port in ((noisy, saving), (saving, noisy)):
        report = compare(reference, port)
        assert (report.ok, found(report, "note")) == (True, [])


@pytest.mark.parametrize(("kind", "axes"), [(ops.Dropout, 4), (ops.Dropout2D, 4), (ops.Dropout3D, 5)])
def test_mindspores_dropouts_mean_what_their_replacements_do(kind, axes):
    x = ops.ones((40, 50, 2, 2, 2)[:axes])
    recorded = []
    gs.record(Cell(lambda x: recorded.append(kind(0.8)(x)[0].asnumpy()) or x * 1), x)
    assert "_replacing" not in kind.__call__.__qualname__
    for y in (recorded[0], kind(0.8)(x)[0].asnumpy()):
        assert (sorted(set(y.flat)), y.mean()) == ([0, 1.25], pytest.approx(1, abs=0.06))
        assert (y.min(-1) == y.max(-1)).all() == (kind is not ops.Dropout)


def test_a_layer_with_hidden_state_still_runs():
    def integrate(self, x):
        self.total = self.total + x
        return self.total * 1

    def build(step):
        return Net(lambda self, x: self.cell(x) * self.cell(x), cell=Net(step, total=0))

    def late_crash(self, x):
        return integrate(self, x) if x.sum() == first else x.absent

    def twice(step):
        model = build(step)
        model.function = lambda self, x: self.cell(x) * self.cell(x + 1)
        return model

    first = data().sum()
    assert ("raised", "cell") in found(
        gs.diff(gs.record(twice(integrate), data()), twice(late_crash)), "error"
    )
