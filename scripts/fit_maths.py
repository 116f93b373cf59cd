"""Fit the polynomials of the CPU kernels' maths, and rewrite their module of constants.

    python scripts/fit_maths.py

Each fit is near-minimax in the relative error of the function that the polynomial is a part of.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import mpmath
from mpmath import mpf

OUTPUT = Path(__file__).parent.parent / "src/gradsmith/kernels/cpu/maths/constants.py"
PRECISION = {32: 24, 64: 53}
WORKING_BITS = 320
TWO_OVER_PI_BITS = 1168


@dataclass(frozen=True)
class Fit:
    meaning: str
    # From a point: the polynomial's ideal value, and the result's relative error per unit of error in it.
    ideal: Callable[[mpf], tuple[mpf, mpf]]
    # From a float's width: the interval's two ends and the number of coefficients.
    shapes: dict[int, tuple[float, float, int]]


def ideal_exp(r):
    return (mpmath.expm1(r) - r) / r**2, r**2 / abs(mpmath.expm1(r))


def ideal_log(z):
    ratio = 2 * mpmath.atanh(mpmath.sqrt(z)) / mpmath.sqrt(z)
    return (ratio - 2) / z, z / ratio


def ideal_log_tail(z):
    value, weight = ideal_log(z)
    return (value - mpf(2) / 3) / z, weight * z


def ideal_sin(z):
    ratio = mpmath.sinc(mpmath.sqrt(z))
    return (ratio - 1) / z, z / ratio


def ideal_cos(z):
    value = mpmath.cos(mpmath.sqrt(z))
    return (value - 1) / z, z / value


def ideal_atan(z):
    ratio = mpmath.atan(mpmath.sqrt(z)) / mpmath.sqrt(z)
    return (ratio - 1) / z, z / ratio


def ideal_erf(a):
    rest = mpmath.erfc(a)
    return -mpmath.log(rest) / a - 1, a * rest / (1 - rest)


def ideal_erfc(q):
    a = 3 * (1 + q) / (1 - q)
    divisor = mpmath.exp(-a * a) / mpmath.erfc(a)
    return (divisor - 1) / a - 2, a / divisor


FITS = {
    "EXP": Fit("expm1(r) = r + r^2 P(r)", ideal_exp, {32: (-0.347, 0.347, 5), 64: (-0.347, 0.347, 11)}),
    "LOG": Fit("2 atanh(s) = 2 s + s^3 P(s^2)", ideal_log, {32: (0, 0.0401, 3), 64: (0, 0.0401, 7)}),
    "LOG_TAIL": Fit("2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)", ideal_log_tail, {64: (0, 0.0401, 8)}),
    "SIN": Fit("sin(r) = r + r^3 P(r^2)", ideal_sin, {32: (0, 0.64, 3), 64: (0, 0.617, 6)}),
    "COS": Fit("cos(r) = 1 + r^2 P(r^2)", ideal_cos, {32: (0, 0.64, 4), 64: (0, 0.617, 7)}),
    "ATAN": Fit("atan(t) = t + t^3 P(t^2)", ideal_atan, {32: (0, 1, 8), 64: (0, 1, 20)}),
    "ERF": Fit("erf(a) = -expm1(-a - a P(a))", ideal_erf, {32: (0, 4, 8), 64: (0, 6, 23)}),
    "ERFC": Fit(
        "erfc(a) = exp(-a^2) / (1 + 2 a + a P((a - 3) / (a + 3)))",
        ideal_erfc,
        {32: (-1, 0.556, 10), 64: (-1, 0.804, 25)},
    ),
}


def sample(fit, width, count):
    """(point, ideal value, weight) at Chebyshev nodes, which crowd the ends as the errors' peaks do."""
    low, high, _ = fit.shapes[width]
    nodes = (mpmath.cospi((i + mpf(0.5)) / count) for i in range(count))
    points = (low + (mpf(high) - low) * (1 + node) / 2 for node in nodes)
    return [(x, *fit.ideal(x)) for x in points]


def errors(coefficients, samples):
    def polynomial(x):
        # No one call of `polyval` suits both mpmath 1.3 and 1.4.
        return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients), mpf(0))

    return [abs(polynomial(x) - value) * weight for x, value, weight in samples]


def normal_equations(samples, emphasis, terms):
    moments, right = [0] * (2 * terms - 1), [0] * terms
    for (x, value, weight), factor in zip(samples, emphasis, strict=True):
        power = factor * weight**2
        for k in range(len(moments)):
            moments[k] += power
            if k < terms:
                right[k] += power * value
            power *= x
    return moments, right


def solve(moments, right, fixed=()):
    """Least squares for the coefficients that follow the fixed ones."""
    free = range(len(fixed), len(right))
    matrix = [[moments[i + j] for j in free] for i in free]
    rest = [right[i] - sum(moments[i + j] * c for j, c in enumerate(fixed)) for i in free]
    return list(mpmath.lu_solve(matrix, rest))


@mpmath.workprec(WORKING_BITS)
def fit_polynomial(fit, width):
    """Lawson's iteration. Coefficients are then rounded one by one, and the rest make up for each."""
    terms = fit.shapes[width][2]
    samples = sample(fit, width, 160)
    emphasis = [1] * len(samples)
    for _ in range(16):
        equations = normal_equations(samples, emphasis, terms)
        misses = errors(solve(*equations), samples)
        worst = max(misses)
        emphasis = [factor * miss / worst for factor, miss in zip(emphasis, misses, strict=True)]
    rounded = []
    while len(rounded) < terms:
        rounded.append(float(mpmath.fadd(solve(*equations, rounded)[0], 0, prec=PRECISION[width])))
    return tuple(rounded)


@mpmath.workprec(WORKING_BITS)
def worst_error(fit, width, coefficients, count=500):
    return float(max(errors(coefficients, sample(fit, width, count))))


def split(value, *widths):
    """Positive floats of the given numbers of bits, whose sum falls just short of the value."""
    pieces = []
    for width in widths:
        pieces.append(float(mpmath.fadd(value, 0, prec=width, rounding="d")))
        value -= pieces[-1]
    return tuple(pieces)


@mpmath.workprec(2 * TWO_OVER_PI_BITS)
def exact_constants():
    return {
        "LN2_PIECES": {32: split(+mpmath.ln2, 15, 24), 64: split(+mpmath.ln2, 41, 53)},
        "HALF_PI_PIECES": {32: split(mpmath.pi / 2, 24, 24, 24), 64: split(mpmath.pi / 2, 33, 33, 33, 53)},
        "TWO_THIRDS_PIECES": split(mpf(2) / 3, 53, 53),
        "TWO_OVER_PI_BITS": TWO_OVER_PI_BITS,
        "TWO_OVER_PI": int(mpmath.ldexp(2 / mpmath.pi, TWO_OVER_PI_BITS)),
    }


def rows(numbers, indent):
    return [indent + " ".join(f"{n!r}," for n in numbers[i : i + 4]) for i in range(0, len(numbers), 4)]


def constant_lines(name, value):
    if isinstance(value, dict):
        return [f"{name} = {{", *(f"    {width}: {pieces}," for width, pieces in value.items()), "}"]
    if isinstance(value, int) and value.bit_length() > 64:
        digits = f"{value:x}"
        chunks = [f'    "{digits[i : i + 80]}"' for i in range(0, len(digits), 80)]
        return [f"{name} = int(", *chunks[:-1], f"{chunks[-1]},", "    16,", ")"]
    return [f"{name} = {value}"]


def polynomial_lines(name, fit):
    yield from ("", f"# {fit.meaning}", f"{name} = {{")
    for width, (low, high, _) in fit.shapes.items():
        coefficients = fit_polynomial(fit, width)
        bound = worst_error(fit, width, coefficients) * 1.06  # Printing two digits must not round it down.
        yield f"    {width}: Polynomial(interval=({low}, {high}), error={bound:.1e}, coefficients=("
        yield from rows(coefficients, " " * 8)
        yield "    )),"
    yield "}"


HEADER = '''"""Written by scripts/fit_maths.py: change that, not this. Tables are keyed by float width."""

from typing import NamedTuple


class Polynomial(NamedTuple):
    interval: tuple[float, float]
    error: float  # The worst relative error that it causes in the function, in exact arithmetic.
    coefficients: tuple[float, ...]  # The constant comes first.


# fmt: off'''


def main():
    lines = [HEADER]
    for name, value in exact_constants().items():
        lines += constant_lines(name, value)
    for name, fit in FITS.items():
        lines += polynomial_lines(name, fit)
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
