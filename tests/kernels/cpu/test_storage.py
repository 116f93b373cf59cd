import numpy as np
import pytest

from gradsmith.kernels.cpu.storage import narrow, widen
from gradsmith.kernels.cpu.target import emit_object, undefined_symbols
from tests.kernels.cpu.harness import AARCH64, AVX512, BASELINE, RUNNABLE, apply, assert_identical, build

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast:RuntimeWarning")

EVERY_HALF = np.arange(1 << 16).astype(np.uint16)
each_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
each_half = pytest.mark.parametrize("stored", ["float16", "bfloat16"])
each_compute = pytest.mark.parametrize("compute", ["float32", "float64"])


def decode(bits, stored):
    return bits.view(np.float16) if stored == "float16" else (bits.astype(np.uint32) << 16).view(np.float32)


@each_target
@each_half
@each_compute
def test_every_half_converts_both_ways(target, stored, compute):
    wide = apply(lambda raw: widen(raw, stored, compute), EVERY_HALF, target=target)
    assert_identical(wide, decode(EVERY_HALF, stored).astype(compute))
    back = apply(lambda x: narrow(x, stored), wide, target=target)
    assert_identical(decode(back, stored), decode(EVERY_HALF, stored))


@each_target
@each_half
@each_compute
def test_every_tie_and_its_neighbours_round_once(target, stored, compute):
    below = EVERY_HALF[np.isfinite(decode(EVERY_HALF, stored)) & (EVERY_HALF < 0x8000)]
    values = decode(below, stored).astype(np.float64)
    steps = np.diff(values)
    ties = (values + np.append(steps, steps[-1]) / 2).astype(compute)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = np.concatenate([below, below + (below & 1), below + 1])
    actual = apply(lambda x: narrow(x, stored), np.concatenate([x, -x]), target=target)
    np.testing.assert_array_equal(actual, np.concatenate([expected, expected | 0x8000]))


@each_target
@each_half
@each_compute
def test_extremes_and_every_kind_of_nan_narrow(target, stored, compute):
    info, integer = np.finfo(compute), compute.replace("float", "int")
    infinity = np.array(np.inf, compute).view(integer)
    nans = np.array([infinity + 1, np.iinfo(integer).max, -1], integer).view(compute)
    x = np.concatenate([nans, np.array([info.max, -info.max, -info.smallest_subnormal], compute)])
    actual = decode(apply(lambda x: narrow(x, stored), x, target=target), stored)
    assert_identical(actual, np.array([np.nan] * 3 + [np.inf, -np.inf, -0.0], actual.dtype))


def test_float64_and_float32_convert_as_in_numpy():
    x = np.array([0.1, -0.0, 1e-40, 1e-60, 1e60, np.nan, 1 + 2.0**-24])
    assert_identical(apply(lambda raw: widen(raw, "float64", "float32"), x), x.astype(np.float32))
    assert_identical(apply(lambda x: narrow(x, "float32"), x), x.astype(np.float32))


@pytest.mark.parametrize("target", [BASELINE, AVX512, AARCH64, RUNNABLE["host"]], ids=lambda t: t.cpu)
@each_half
@each_compute
def test_conversions_call_no_library(target, stored, compute):
    for lanes in (1, 3, 32):
        module, _ = build(lambda x: narrow(widen(x, stored, compute) * 3, stored), ["uint16"], target, lanes)
        assert undefined_symbols(emit_object(module, target)) == set()
