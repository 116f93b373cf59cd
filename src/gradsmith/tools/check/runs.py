"""The records of what goes into one run of a subject, and of what comes out."""

import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.checking import Seen, WrongCount
from gradsmith.adapters.models import Array, Unreadable
from gradsmith.errors import GradsmithError

EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}

# An upstream gradient for all the results end to end: an array, a function of their size, or one number,
# which is given with stride 0.
Dy = Array | Callable[[int], Array] | float


def has_gradient(dtype: str) -> bool:
    """Whether a result of this dtype has a gradient. That includes some that are never probed, as float8."""
    return "float" in dtype or "complex" in dtype


def rounded(values: Any, dtype: str) -> Array:
    """The nearest values that `dtype` has, as float64."""
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype).astype(np.float64)
    fraction, exponent = np.frexp(values)
    return rounded(np.ldexp(np.rint(fraction * 256) / 256, exponent), "float32")


@lru_cache(maxsize=8)
def weights(size: int) -> Array:
    """An upstream gradient of both signs, with values that every dtype holds and that read well."""
    generator = np.random.default_rng(size)
    return np.asarray(generator.choice([-1.0, 1.0], size) * generator.integers(4, 13, size) / 8)


class Between(NamedTuple):
    """A second forward before the first backward, on `factor * data + shift`. A factor of 0 leaves it out."""

    factor: float = 0.0
    shift: float = 0.0
    # Whether the backward pass goes through it too, with a gradient of zero.
    is_used: bool = False


class Probe(NamedTuple):
    """One input for a subject: a value for each slot, and how the subject is used."""

    arrays: tuple[Array, ...]
    # The dtype of every float tensor, or None for the examples' own.
    dtype: str | None = None
    # The slots whose every element is a case of its own, with its own element of the result.
    wide: frozenset[int] = frozenset()
    # The rest says how the subject is used. These slots are not differentiated after all.
    frozen: frozenset[int] = frozenset()
    records: bool = True
    # "inputs" or "dy", to give those in another order in memory.
    scattered: str | None = None
    between: "Between | None" = None

    def replacing(self, slot: int, values: Any) -> "Probe":
        return self._replace(arrays=(*self.arrays[:slot], np.asarray(values), *self.arrays[slot + 1 :]))


@dataclass
class ProbeRun:
    """The outcome of one run on a probe. `values` has all the results end to end."""

    seen: Seen = field(default_factory=Seen)
    values: Array = field(default_factory=lambda: np.zeros(0))
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    dy: Array | None = None
    # By slot. One that got no gradient is absent.
    gradients: dict[int, Array] = field(default_factory=dict)

    @property
    def live(self) -> Array:
        """For each of the values, whether it claims to have a gradient."""
        claims = [has_gradient(name) and i not in self.seen.constant for i, name in enumerate(self.dtypes)]
        return np.repeat(claims, [math.prod(shape) for shape in self.shapes])

    def gradient(self, probe: Probe, slot: int) -> Array:
        return self.gradients.get(slot, np.zeros(probe.arrays[slot].shape))


class Failure(Exception):
    """The error for a subject that has raised `error`. `run` holds what was seen up to then."""

    def __init__(self, error: Exception, run: ProbeRun):
        super().__init__(error)
        self.error = error
        self.run = run
        self.in_backward = run.dy is not None
        # The first line only, and no address, so that a report is the same each time.
        said = re.sub(r" at 0x[0-9a-f]+", "", str(error).strip().partition("\n")[0])
        said = textwrap.shorten(said, 300, placeholder="...")
        is_ours = isinstance(error, NoTensor | WrongCount | Unreadable | GradsmithError)
        self.summary = said if is_ours else f"{type(error).__name__}: {said}".rstrip(": ")


class NoTensor(Exception):
    """The error for a subject that returns no tensor."""


def same(first: ProbeRun, second: ProbeRun) -> bool:
    """Whether two runs have exactly equal values and gradients."""
    pairs = zip(
        (first.values, *first.gradients.values()), (second.values, *second.gradients.values()), strict=False
    )
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
