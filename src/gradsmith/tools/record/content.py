"""The content of a recording. docs/diff.md describes each field, as part of the file format."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.record.values import Stored


@dataclass
class RecordedModule:
    """A module of the reference, under all its names."""

    names: list[str]
    type: str
    training: bool


@dataclass
class Weight:
    """A parameter or a buffer."""

    names: list[str]
    trainable: bool
    value: Stored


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


@dataclass
class Content:
    """A recording's data. `calls` are in the order in which they began, so inner ones follow their caller."""

    framework: str
    modules: list[RecordedModule]
    weights: list[Weight]
    calls: list[RecordedCall]
    read: Callable[[str], Array]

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
