"""Every op of the catalogue against its mathematics, from the smallest finite inputs to the largest."""

import functools

import mpmath as mp
import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, f32
from tests.conformance.catalogue import RECORDS
from tests.conformance.test_catalogue_beyond_elements import NAMES

pytestmark = pytest.mark.needs("catalogue")

LARGEST = float(np.finfo(np.float32).max)
SIZES = [
    1e-30,
    1e-4,
    0.11,
    0.31,
    0.5,
    0.75,
    1,
    1.5,
    2.5,
    3,
    3.2,
    3.7,
    5,
    12,
    25,
    100,
    1e4,
    1e12,
    1e25,
    LARGEST,
]
# Six of each, which meets every other input's values and both signs of `dy`.
POINTS = np.repeat(f32([0, *SIZES, *(-size for size in SIZES)]), 6)
DY = np.resize(f32([1, -1, 0.5, -0.25, -1, 1, 0.75]), len(POINTS))


@functools.cache
def mathematics(name):
    """The inputs, and rows with the value and each gradient."""
    record = RECORDS[name]
    inputs = [POINTS, *(np.resize(f32(values), len(POINTS)) for values in record.others)]
    rows = []
    with mp.workdps(120):
        step = mp.mpf(10) ** -40
        for dy, *point in (map(mp.mpf, column) for column in np.array([DY, *inputs]).T.tolist()):
            value = record.value(*point)
            if record.gradients:
                gradients = record.gradients(dy, *point)
            else:
                moved = ([x + step * (i == j) for j, x in enumerate(point)] for i in range(len(point)))
                gradients = [dy * (record.value(*other) - value) / step for other in moved]
            rows.append([float(number) for number in (value, *gradients)])
    return inputs, np.array(rows).T


@pytest.mark.parametrize("name", RECORDS)
def test_op_matches_its_mathematics_and_stays_finite(backend, name):
    inputs, expected = mathematics(name)
    y, gradients = backend.run(
        getattr(gs.ops, name.split()[0]), *inputs, dy=DY, **dict(RECORDS[name].options)
    )
    for position, (actual, wanted) in enumerate(zip((y, *gradients), expected, strict=True)):
        actual = np.zeros_like(y) if actual is None else actual
        fits = abs(wanted / DY if position else wanted) <= LARGEST
        assert np.isfinite(actual[fits]).all()
        # Further out, float32 cannot hold an angle's phase.
        compared = fits & (name != "snake" or abs(POINTS) <= 100)
        # A value has to be accurate in its tails. A gradient is a difference, and may cross zero.
        assert_close(actual[compared], wanted[compared], rtol=5e-5, atol=1e-6 if position else 1e-36)


def test_stochastic_round_is_unbiased(backend):
    backend.seed(0)
    x = np.repeat(f32([-1.25, 3, 0.5, 1e25]), 2000).reshape(4, -1)
    y, (dx,) = backend.run(gs.ops.stochastic_round, x)
    assert [set(row) for row in y.tolist()] == [{-2, -1}, {3}, {0, 1}, {x[3, 0].item()}]
    assert_close(y[:3].mean(1), [-1.25, 3, 0.5], atol=0.05)
    assert_equal(dx, np.ones_like(x))


def test_every_op_has_a_record():
    assert {name.split()[0] for name in RECORDS} | {"stochastic_round", *NAMES} == set(gs.ops.__all__)
