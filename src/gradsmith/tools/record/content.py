"""The content of a recording. docs/recordings.md describes each field, as part of the file format."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.models import Array, NoiseKind
from gradsmith.tools.record.values import Stored

VERSION = 2


@dataclass
class RecordedModule:
    """A module of the reference, under all its names."""

    names: list[str]
    type: str
    training: bool
    # Its public attributes that are numbers, strings or lists of numbers.
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Weight:
    """A parameter or a buffer."""

    names: list[str]
    trainable: bool
    value: Stored
    # Whether checkpoints hold it.
    persistent: bool = True


class Draw(NamedTuple):
    """One random draw, in its standard form. `order` counts the draws of the whole recording."""

    order: int
    kind: NoiseKind
    key: str


@dataclass
class RecordedCall:
    """One call of a module of the reference."""

    name: str
    parent: int | None
    arguments: dict[Any, Any]
    result: Any = None
    # By weight, the part of its gradient that this call's own code gives.
    weight_grads: dict[str, str] = field(default_factory=dict)
    # Whether it cannot be replaced by its result, and so counts as its parent's own code.
    inline: bool = False
    # Why it cannot be compared, if it cannot.
    skipped: str | None = None
    # The noise that this call's own code has drawn, and whether it has drawn other noise too.
    draws: list[Draw] = field(default_factory=list)
    random: bool = False
    # By weight, its values after this call's own code, if that changes the recorded ones.
    updates: dict[str, str] = field(default_factory=dict)
    # For a call with several results: by result and then by argument, that result's part of the gradient.
    result_grads: dict[str, dict[str, str]] = field(default_factory=dict)
    # Whether it changes an argument in place.
    overwrites: bool = False


@dataclass
class Content:
    """A recording's data. `calls` are in the order in which they began, so inner ones follow their caller."""

    framework: str
    modules: list[RecordedModule]
    weights: list[Weight]
    calls: list[RecordedCall]
    read: Callable[[str], Array]
    version: int = VERSION

    def ends(self) -> list[int]:
        """For each call, the index after the last call inside it."""
        ends = list(range(1, len(self.calls) + 1))
        for index in reversed(range(len(self.calls))):
            if (parent := self.calls[index].parent) is not None:
                ends[parent] = max(ends[parent], ends[index])
        return ends

    def in_order_of_return(self) -> list[int]:
        ends = self.ends()
        return sorted(range(len(ends)), key=lambda index: (ends[index], -index))


class Arrays(dict[str, Array]):
    """A store that holds equal arrays once: most results are also the next call's argument."""

    def add(self, values: Array) -> str:
        values = np.asarray(values, order="C")
        digest = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
        digest.update(values.reshape(-1).view(np.uint8).data)
        key = digest.hexdigest()[:24]
        if key not in self:
            self[key] = values.copy()
        return key
