"""The functions for number formats. The steps among them give the same bits on every path."""

import math
import numbers
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from gradsmith.compiler.formats import FORMATS, Format
from gradsmith.language.maths import Real
from gradsmith.language.scope import Misuse, current
from gradsmith.language.value import TracedValue, as_float, compute

FormatName = Literal["e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "float16", "bfloat16"]
MOST_LEVELS = 256


def exp2(x: Real) -> TracedValue:
    """2 ** x, exact where `x` is whole."""
    return compute("exp2", x)


def log2(x: Real) -> TracedValue:
    """The logarithm to base 2, exact at powers of two."""
    return compute("log2", x)


def exponent(x: Real) -> TracedValue:
    """floor(log2(abs(x))), exactly, and minus infinity at 0. Its gradient is zero."""
    return compute("exponent", x)


def round_float(x: Real, format: FormatName) -> TracedValue:
    """The nearest value of a small float format, and the even one at a tie. Its gradient is zero.

    Subnormals are kept, overflow gives the format's largest value, and NaN stays NaN.
    """
    format_named(format)
    return compute(f"round_{format}", x)


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise Misuse(f"asks for the unknown format {name!r}", f"Pass one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[name]


def nearest(x: Real, levels: Iterable[float]) -> TracedValue:
    """The nearest of up to 256 constant levels, and the lower one at a tie. Its gradient is zero.

    The levels may come in any order. NaN stays NaN.
    """
    rising = sorted(set(_checked(levels)))
    # Each level costs a comparison and a choice.
    current().grow(2 * len(rising))
    return compute("nearest", x, *rising)


def _checked(levels: Iterable[object]) -> list[float]:
    fix = f"Pass a list, a tuple or a NumPy vector of 1 to {MOST_LEVELS} finite numbers."
    try:
        given = [levels] if isinstance(levels, TracedValue) else list(islice(levels, MOST_LEVELS + 1))
    except TypeError:
        raise Misuse(f"gives `gs.nearest` a `{type(levels).__name__}` as its levels", fix) from None
    if not given or len(given) > MOST_LEVELS:
        raise Misuse(f"gives `gs.nearest` {f'more than {MOST_LEVELS}' if given else 'no'} levels", fix)
    found = []
    for level in given:
        if isinstance(level, TracedValue):
            raise Misuse(
                "gives `gs.nearest` a level that is not known until the op runs",
                "Levels are constants. To scale them, write `scale * gs.nearest(x / scale, levels)`.",
            )
        if not isinstance(level, numbers.Real):
            raise Misuse(f"gives `gs.nearest` a `{type(level).__name__}` as a level", fix)
        if not math.isfinite(number := as_float(level)):
            raise Misuse(f"gives `gs.nearest` the level {number}, which is not finite", fix)
        found.append(number)
    return found
