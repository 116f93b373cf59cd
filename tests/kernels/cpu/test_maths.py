import functools

import mpmath
import numpy as np
import pytest

from gradsmith.kernels.cpu.maths import FUNCTIONS
from gradsmith.kernels.cpu.maths.power import power_by_scalar
from gradsmith.kernels.cpu.target import emit_object, undefined_symbols
from tests.kernels.cpu.harness import AARCH64, AVX512, RUNNABLE, apply, assert_identical, build, jit

pytestmark = pytest.mark.filterwarnings(
    "ignore:(invalid value|overflow|divide by zero) encountered:RuntimeWarning"
)

each_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])

EXACT = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint, "sqrt": np.sqrt}

# In ULP, a little above the worst errors in docs/accuracy.md.
BOUNDS = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 2,
    "log1p": 2,
    "tanh": 3,
    "erf": 3,
    "erfc": 4,
    "sin": 3,
    "cos": 3,
    "atan": 2.5,
}

# The result at -inf, -0, 0 and inf.
EDGES = {
    "exp": [0, 1, 1, np.inf],
    "expm1": [-1, -0.0, 0, np.inf],
    "log": [np.nan, -np.inf, -np.inf, np.inf],
    "log1p": [np.nan, -0.0, 0, np.inf],
    "tanh": [-1, -0.0, 0, 1],
    "erf": [-1, -0.0, 0, 1],
    "erfc": [2, 1, 1, 0],
    "sin": [np.nan, -0.0, 0, np.nan],
    "cos": [np.nan, 1, 1, np.nan],
    "atan": [-np.pi / 2, -0.0, 0, np.pi / 2],
}

# The float32 and the float64 that lie closest to a multiple of pi/2.
CLOSEST_TO_A_QUADRANT = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]


@functools.cache
def compiled(name, dtype, target):
    return jit(FUNCTIONS[name], [dtype] * (2 if name in ("pow", "fmod") else 1), target)


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def with_neighbours(values, dtype):
    x = np.array(values).astype(dtype)
    x = np.concatenate([np.nextafter(x, -np.inf), x, np.nextafter(x, np.inf)])
    return np.concatenate([x, -x])


def landmarks(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    values = [0, info.smallest_normal, 0.5, 1, 1.5, 2, 2.5, 3, whole / 2, whole, 2 * whole, info.max]
    return np.append(with_neighbours(values, dtype), np.array(np.nan, dtype))


def arguments(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    underflow = -np.log(float(info.smallest_subnormal))
    hard = [np.log(float(info.max)), underflow, underflow + np.log(2), np.sqrt(underflow), 0.25, 0.75, 4, 6]
    hard += list(np.log(2) * np.arange(0.25, 4, 0.25))
    if name in ("sin", "cos"):
        multiples = np.concatenate([np.arange(1, 200), 29 * 2 ** np.arange(20), rng.integers(1, 10**6, 100)])
        hard += [*(multiples * np.pi / 2), 2.0**17, 2.0**20, *CLOSEST_TO_A_QUADRANT]
    spread = [rng.uniform(-end, end, 400) for end in (1, 4, np.sqrt(underflow), underflow)]
    spread += [rng.choice([-1, 1], 600) * 2 ** rng.uniform(-60, 30, 600), 1 + rng.normal(0, 1e-3, 100)]
    spread += [info.smallest_normal * 2 ** rng.uniform(-info.nmant, 2, 50)]
    parts = [*spread, any_bits(rng, dtype, 600), landmarks(dtype), with_neighbours(hard, dtype)]
    x = np.concatenate(parts).astype(dtype)
    return x[np.isfinite(x) & (x > {"log": 0, "log1p": -1}.get(name, -np.inf))]


@functools.cache
def reference(name, dtype):
    x = arguments(name, dtype)
    # Far beyond their limits, mpmath would work out exponents of hundreds of digits.
    tame = np.clip(x, -1000, 1000) if name in ("exp", "expm1", "tanh", "erf", "erfc") else x
    with mpmath.workprec(90):
        return x, [getattr(mpmath, name)(value) for value in tame.tolist()]


def ulp_errors(actual, exact):
    nearest = np.array([float(value) for value in exact]).astype(actual.dtype)
    size = np.minimum(abs(nearest), np.nextafter(np.finfo(actual.dtype).max, actual.dtype.type(0)))
    triples = zip(actual.tolist(), exact, np.spacing(size).tolist(), strict=True)
    errors = np.array([float(abs(value - got) / spacing) for got, value, spacing in triples])
    return np.where(np.isinf(nearest) & (actual == nearest), 0, errors)


def test_every_function_has_a_test():
    assert set(FUNCTIONS) == {*EXACT, *BOUNDS, "pow", "fmod", "exponent", "power_of_two"}


@each_target
@each_dtype
@pytest.mark.parametrize("name", EXACT)
def test_exact_functions_agree_with_numpy(name, dtype, target):
    x = np.concatenate([arguments(name, dtype), landmarks(dtype), np.arange(-9, 9, 0.5, dtype)])
    assert_identical(compiled(name, dtype, target)(x), EXACT[name](x))


@each_target
@each_dtype
def test_exponents_to_and_from_the_bits(dtype, target):
    n = np.arange(-1100, 1101)
    powers = np.ldexp(np.ones(1, dtype), n.astype(np.int32))
    assert_identical(compiled("power_of_two", dtype, target)(n), powers)
    x = np.concatenate([with_neighbours(powers, dtype), arguments("exp", dtype), landmarks(dtype)])
    expected = np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(abs(x))).astype(dtype)
    assert_identical(compiled("exponent", dtype, target)(x), expected)


@each_target
@each_dtype
@pytest.mark.parametrize("name", BOUNDS)
def test_error_against_mpmath(name, dtype, target):
    x, exact = reference(name, dtype)
    errors = ulp_errors(compiled(name, dtype, target)(x), exact)
    assert errors.max() <= BOUNDS[name], f"at {x[errors.argmax()]!r}"


@each_target
@each_dtype
@pytest.mark.parametrize("name", BOUNDS)
def test_zeros_infinities_and_nans(name, dtype, target):
    function = compiled(name, dtype, target)
    assert_identical(function(np.array([-np.inf, -0.0, 0, np.inf], dtype)), np.array(EDGES[name], dtype))
    bits = any_bits(np.random.default_rng(1), dtype, 200_000)
    assert np.isnan(function(bits[np.isnan(bits)])).all()


@each_target
@each_dtype
def test_logarithms_at_the_end_of_their_domain(dtype, target):
    below = -np.array([np.finfo(dtype).smallest_subnormal, 1e-5, 1, np.finfo(dtype).max], dtype)
    assert np.isnan(compiled("log", dtype, target)(below)).all()
    assert_identical(compiled("log1p", dtype, target)(below - 1), np.array([-np.inf] + [np.nan] * 3, dtype))


@functools.cache
def power_reference(dtype):
    rng, info = np.random.default_rng(2), np.finfo(dtype)
    near_one = 1 + rng.choice([-1, 1], 500) * 2 ** rng.uniform(-info.nmant, -1, 500)
    base = np.concatenate([abs(any_bits(rng, dtype, 500)), rng.uniform(0.7, 1.6, 2000), near_one])
    base = base.astype(dtype)[np.isfinite(base)]
    base = np.append(base[base != 1], [info.smallest_subnormal, info.max])
    # Results over the whole range, and a little beyond both of its ends.
    log_result = rng.uniform(info.minexp - info.nmant - 3, info.maxexp + 3, len(base))
    exponent = (log_result / np.log2(base)).astype(dtype)
    with mpmath.workprec(160):  # mpmath 1.3 loses as many bits as a half-integer exponent has.
        return base, exponent, list(map(mpmath.power, base.tolist(), exponent.tolist()))


@each_target
@each_dtype
def test_pow_against_mpmath(dtype, target):
    base, exponent, exact = power_reference(dtype)
    errors = ulp_errors(compiled("pow", dtype, target)(base, exponent), exact)
    assert errors.max() <= {"float32": 0.501, "float64": 2.5}[dtype]


@each_target
@each_dtype
def test_pow_has_the_special_cases_of_numpy(dtype, target):
    base, exponent = (grid.ravel() for grid in np.meshgrid(landmarks(dtype), landmarks(dtype)))
    actual, expected = compiled("pow", dtype, target)(base, exponent), np.power(base, exponent)
    special = ~np.isfinite(expected) | (expected == 0) | (abs(base) == 1) | (exponent == 0)
    assert_identical(actual[special], expected[special])
    np.testing.assert_array_max_ulp(actual[~special], expected[~special], 3)


@each_target
@each_dtype
def test_representable_powers_are_exact(dtype, target):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(a, b, a**b) for a in range(-200, 200) for b in range(54) if abs(a**b) < limit]
    cases += [(2, b, 2.0**b) for b in range(-149, 128)] + [(a * a, 0.5, a) for a in range(1000)]
    base, exponent, expected = np.array(cases, dtype).T
    assert_identical(compiled("pow", dtype, target)(base, exponent), expected)


@each_target
@each_dtype
def test_fmod_is_exact_for_every_ratio(dtype, target):
    rng, count = np.random.default_rng(3), 20_000
    divisor = any_bits(rng, dtype, count)
    multiple = (divisor * np.floor(2 ** rng.uniform(0, 60, count))).astype(dtype)
    denormal = (np.finfo(dtype).smallest_normal * rng.uniform(-1, 1, count)).astype(dtype)
    pairs = [
        [grid.ravel() for grid in np.meshgrid(landmarks(dtype), landmarks(dtype))],
        (any_bits(rng, dtype, count), divisor),
        (multiple, divisor),
        (np.nextafter(multiple, 0), divisor),
        (divisor, denormal),
        (denormal[::-1] * 9, denormal),
    ]
    a, b = np.concatenate(pairs, axis=1)
    assert_identical(compiled("fmod", dtype, target)(a, b), np.fmod(a, b))


@each_dtype
@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_a_lane_ignores_the_slow_path_of_its_neighbours(dtype, lanes):
    x = np.random.default_rng(4).permutation(arguments("sin", dtype))
    host = RUNNABLE["host"]
    assert_identical(apply(FUNCTIONS["sin"], x, lanes=lanes), compiled("sin", dtype, host)(x))
    assert_identical(apply(FUNCTIONS["fmod"], x, x[::-1], lanes=lanes), np.fmod(x, x[::-1]))


def test_sin_and_cos_share_work_only_on_the_same_value():
    x, sin, cos = arguments("sin", "float32"), FUNCTIONS["sin"], FUNCTIONS["cos"]
    alone = functools.partial(compiled, dtype="float32", target=RUNNABLE["host"])
    expected = alone("sin")(x) * alone("cos")(x) + alone("cos")(x / 2)
    assert_identical(apply(lambda x: sin(x) * cos(x) + cos(x / 2), x), expected)
    module, _ = build(lambda x: sin(x) * cos(x), ["float32"], RUNNABLE["host"], 32)
    assert str(module.globals["run"]).count("_reduce_large") == 1


@pytest.mark.parametrize("target", [AVX512, AARCH64], ids=["avx512", "aarch64"])
@each_dtype
def test_other_processors_need_no_library(dtype, target):
    def everything(a, b):
        for name, function in FUNCTIONS.items():
            a = function(a, b) if name in ("pow", "fmod") else function(a)
        return a

    module, _ = build(everything, [dtype] * 2, target, 16)
    assert undefined_symbols(emit_object(module, target)) == set()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_by_a_scalar_is_the_same_power(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        1,
        info.max,
        np.inf,
        np.nan,
        *np.geomspace(1e-12, 1e12, 500),
    ]
    x = np.array([*sizes, *np.negative(sizes)], dtype)
    by_scalar = jit(power_by_scalar, [dtype] * 2)
    for exponent in (2, 1, 3, 0.5, -0.5, -1, -2, 0, 2.5, -3):
        actual = by_scalar(x, np.full_like(x, exponent))
        with np.errstate(all="ignore"):
            expected = np.array([np.power(one, np.longdouble([exponent] * 2))[0] for one in x]).astype(dtype)
        np.testing.assert_allclose(
            actual, expected, 2 * info.eps, info.smallest_subnormal, err_msg=str(exponent)
        )
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()
