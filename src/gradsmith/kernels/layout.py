"""How a kernel reaches each operand.

A kernel makes one flat pass over the result, in the order of its memory. An operand that is broadcast can be
read, or its gradient summed, in that pass if flat index i maps to its element (i // inner) % channels. That
covers scalars and per-channel vectors on any axis, in any dense layout.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

# No kernel handles more elements at a time than this.
MAX_LANES = 32
ITEM_SIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Kind(enum.Enum):
    """The ways in which an operand's elements can line up with the result's."""

    FULL = "one element for each of the result's"
    BITS = "one bit for each element of the result, lowest first"
    NUMBER = "a Python float"
    SCALAR = "one element"
    REPEATED = "broadcast, with each element used at least MAX_LANES times in a row"
    TILED = "broadcast, with shorter repeats"
    # In a scan, the kinds above describe one step, and these are further ones.
    SEQUENCE = "one element for each of every step's"
    UNREAD = "an input that only gives the scan its shape"
    TOTAL = "a float64 for each element, to which every step adds"


class Access(NamedTuple):
    """How a kernel reaches one operand. Flat index i maps to its element (i // inner) % channels."""

    kind: Kind
    dtype: str = ""
    channels: int = 1
    inner: int = 1
    statistic: str = ""  # for an output that is a reduction's result and not a gradient: "sum" or "amax"


class Frame(NamedTuple):
    """The result's shape, and its axes from the slowest to the fastest in memory."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    @staticmethod
    def like(shape: Sequence[int], strides: Sequence[int] | None) -> "Frame":
        """The dense layout that is nearest to `strides`."""
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if strides is not None and all(strides[axis] for axis in axes):
            axes.sort(key=lambda axis: -strides[axis])
        return Frame(tuple(shape), tuple(axes))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def one_step(self, axis: int) -> "Frame":
        """This frame, with size 1 on the negative `axis`."""
        time = len(self.shape) + axis
        shape = tuple(1 if other == time else size for other, size in enumerate(self.shape))
        return Frame(shape, tuple(other for other in self.order if other != time))

    # A call with a new shape asks for the same strides many times.
    @functools.lru_cache(maxsize=64)  # noqa: B019
    def dense_strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The strides of a new tensor that broadcasts to the result, with its axes in the same order."""
        lead = len(self.shape) - len(shape)
        strides = {}
        step = 1
        for axis in reversed(self.order):
            if axis >= lead:
                strides[axis - lead] = step
                step *= shape[axis - lead]
        # Axes of length 1 are free, and frameworks recognise a layout best if they continue the next axis.
        step = 1
        for axis in reversed(range(len(shape))):
            step = strides.setdefault(axis, step) * shape[axis]
        return tuple(strides[axis] for axis in range(len(shape)))

    def access(self, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Access | None:
        """How to reach a tensor that broadcasts to the result, or None if one flat pass cannot."""
        lead = len(self.shape) - len(shape)
        if lead < 0 or any(
            size not in (1, whole) for size, whole in zip(shape, self.shape[lead:], strict=True)
        ):
            raise ValueError(f"{tuple(shape)} does not broadcast to {self.shape}")
        if dtype not in ITEM_SIZE:
            return None
        channels = inner = 1
        finished = False
        for axis in reversed(self.order):
            if axis >= lead and shape[axis - lead] != 1 and strides[axis - lead] != 0:
                if finished or strides[axis - lead] != channels:
                    return None
                channels *= self.shape[axis]
            elif channels == 1:
                inner *= self.shape[axis]
            else:
                finished = True
        if channels == self.size:
            return Access(Kind.FULL, dtype)
        kind = Kind.SCALAR if channels == 1 else Kind.REPEATED if inner >= MAX_LANES else Kind.TILED
        return Access(kind, dtype, channels, inner)
