"""Guesses at why a layer differs, from its settings."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.models import Array

# What the frameworks' built-in layers call the same setting.
_SYNONYMS = (
    ("negative_slope", "alpha", "slope"),
    ("eps", "epsilon"),
    ("p", "rate"),
    ("groups", "group", "num_group"),
    ("dim", "axis"),
    ("padding", "pad"),
    ("kernel_size", "kernel"),
    ("dilation", "dilate"),
)
# These change no result.
_IGNORED = ("inplace", "momentum", "keep_prob", "requires_grad", "is_top_cell", "has_bprop", "arguments_key")


class Hint(NamedTuple):
    """A sentence for the user, and the part of it that is the same wherever the cause is."""

    text: str = ""
    cause: tuple[str, ...] = ()
    # Whether it names a setting, which is a cause of its own even in a layer that lacks a weight.
    is_setting: bool = False
    # Without a `text`: facts that may bear on the fault, which follow the usual advice.
    clues: tuple[str, ...] = ()


def settings(theirs: Mapping[str, Any], ours: Mapping[str, Any], of: str = "") -> Hint:
    """The settings that differ between the reference's module and the port's. `of` names an inner module."""
    theirs, ours = ({k: _collapsed(v) for k, v in one.items() if k not in _IGNORED} for one in (theirs, ours))
    pairs = _namesakes(theirs, ours)
    # In a class of the user's own, one float on each side is probably the same setting.
    paired = {name for pair in pairs for name in pair}
    floats = [
        [
            name
            for name, value in a.items()
            if type(value) is float and name not in paired and value not in b.values()
        ]
        for a, b in ((theirs, ours), (ours, theirs))
    ]
    pairs += zip(*floats, strict=True) if [*map(len, floats)] == [1, 1] else ()
    return _differing([(a, b) for a, b in pairs if theirs[a] != ours[b]], theirs, ours, of)


def float_settings(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Hint:
    """The float settings of one name that differ. Recorded values may not show these, as for an epsilon."""
    floats = [(a, b) for a, b in _namesakes(theirs, ours) if type(theirs[a]) is type(ours[b]) is float]
    pairs = [(a, b) for a, b in floats if not math.isclose(theirs[a], ours[b], rel_tol=1e-6)]
    return _differing(pairs, theirs, ours)


def _namesakes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The pairs of settings that have the same name, or are synonyms."""
    pairs = [(name, name) for name in theirs if name in ours]
    for group in _SYNONYMS:
        lone = [
            [name for name in group if name in a and name not in b]
            for a, b in ((theirs, ours), (ours, theirs))
        ]
        pairs += zip(*lone, strict=False)
    return pairs


def _differing(
    pairs: list[tuple[str, str]], theirs: Mapping[str, Any], ours: Mapping[str, Any], of: str = ""
) -> Hint:
    said = "; ".join(
        f"`{a}` is {theirs[a]!r} in the reference, and {f'`{b}` is ' * (a != b)}{ours[b]!r} in the port"
        for a, b in pairs
    )
    text = said and f"The settings{of and f' of `{of}`'} differ: {said}."
    return Hint(text, tuple(name for name, _ in pairs), is_setting=bool(pairs))


def momentum(theirs: Mapping[str, Any], ours: Mapping[str, Any], is_other_framework: bool) -> Hint:
    wanted, actual = theirs.get("momentum"), ours.get("momentum")
    if not isinstance(wanted, float) or not isinstance(actual, float) or np.isclose(wanted, actual):
        return Hint()
    text = f"It takes {actual:.6g} of each batch's statistics, and the reference {wanted:.6g}."
    if is_other_framework:
        text += " torch's `momentum` is that share, and MindSpore's and MXNet's is 1 minus it."
    return Hint(text, ("momentum",))


def is_other_estimate(before: Array, expected: Array, actual: Array, share: Any, count: float) -> bool:
    """Whether two running variances differ only by dividing the batch's by `count` or by one less."""
    if not isinstance(share, float) or count <= 1:
        return False
    kept = (1 - share) * before.reshape(-1)
    factors = (count - 1) / count, count / (count - 1)
    return any(np.allclose(actual, kept + factor * (expected - kept), 1e-4, 0) for factor in factors)


def _collapsed(value: Any) -> Any:
    """A stride of (2, 2) is one of 2."""
    return value[0] if isinstance(value, list) and len(set(map(repr, value))) == 1 else value
