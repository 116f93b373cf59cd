"""The key and the guard that tell whether a call's values are laid out like an earlier call's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradsmith.compiler.source import load_module
from gradsmith.frameworks.torch import private
from gradsmith.language.config import kernels_enabled

PLAIN = (Tensor, Parameter)


def layout_key(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """What a route depends on, or None unless every value is a float or a plain tensor with memory."""
    key: list[Any] = [kernels_enabled()]
    for value in values:
        kind = type(value)
        if kind is float:
            key.append(None)
            continue
        if kind is not Tensor and kind is not Parameter:
            return None
        try:
            # No address: empty, meta, or an all-zero gradient. An error: sparse, nested, batched or wrapped.
            if not value.data_ptr() or value.is_neg():
                return None
            key += value.dtype, value.shape, value.stride(), value.device, value.requires_grad
        except RuntimeError:
            return None
    return tuple(key)


def guarded(
    run: Callable[..., Any], values: Sequence[Any], watched: Sequence[int], lost: float
) -> Callable[[Sequence[Any]], Any]:
    """A function of other values, which gives `run(*others)` if they are laid out like these, and else None.

    It also gives None if a number at a position in `watched` is not zero, and no larger than `lost`.
    """
    is_number = tuple(type(value) is float for value in values)
    are_alike = private.tensor_guard([value for value in values if type(value) is not float])
    return _unrolled(is_number, tuple(watched))(run, are_alike, lost)


@functools.cache
def _unrolled(is_number: tuple[bool, ...], watched: tuple[int, ...]) -> Callable[..., Callable[..., Any]]:
    """The guard, written out for so many values. Loops over them would cost more than a small kernel."""
    names = [f"x{i}" for i in range(len(is_number))]
    tensors = [name for name, number in zip(names, is_number, strict=True) if not number]
    tests = [
        # torch 2.13's guard would abort the process on a nested tensor.
        *(
            f"type({x}) in PLAIN and not {x}.is_nested" if x in tensors else f"type({x}) is float"
            for x in names
        ),
        *(f"not 0 < abs(x{i}) <= lost" for i in watched),
        f"are_alike({', '.join(tensors)})",
    ]
    lines = [
        "def bind(run, are_alike, lost):",
        "    def attempt(values):",
        f"        [{', '.join(names)}] = values",
        f"        if {' and '.join(tests)}:",
        f"            return run({', '.join(names)})",
        "    return attempt",
    ]
    bind: Callable[..., Callable[..., Any]] = load_module("\n".join(lines) + "\n", {"PLAIN": PLAIN}).bind
    return bind
