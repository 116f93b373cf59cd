"""Readings: the pairs of the reference's arrays and a model's, which a trial takes and a verdict judges."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from gradsmith.adapters.models import Array
from gradsmith.tools.record.values import Stored

ReadingKind = Literal["forward", "input-grad", "parameter-grad", "buffer-update"]
# A change of an array's values by about as much as rounding could cause.
Nudge = Callable[[Array], Array]


class Reading(NamedTuple):
    """One array of the reference's, and what the model gave for it."""

    kind: ReadingKind
    what: str
    expected: Array
    actual: Array
    dtypes: tuple[str, ...]
    # The recorded tensor that this is the value or the gradient of, if any.
    stored: Stored | None = None
    # How many children had returned when the model made this value.
    after: int = 0
    # For an update, the values that it started from.
    before: Array | None = None


def paired(recorded: Mapping[str, Stored], given: Mapping[str, Any]) -> dict[str, Stored]:
    """The recorded tensor for each of the model's paths. A port may have other containers, or keys."""
    if len(recorded) != len(given):
        return {path: recorded[path] for path in given if path in recorded}
    others = iter(stored for path, stored in recorded.items() if path not in given)
    return {path: recorded.get(path) or next(others) for path in given}


def other_shape(what: str, actual: Array, expected: Array) -> str:
    return f"The shape of {what} is {actual.shape}, and the reference's {expected.shape}."
