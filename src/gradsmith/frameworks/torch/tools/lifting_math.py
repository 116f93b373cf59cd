"""Lets `math.sqrt(alpha)` stay a formula while the scalar `alpha` is traced as a tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MATH = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos", "tan", "atan", "erf")


@contextmanager
def tensors_in_math(modules: Sequence[dict[str, Any]]) -> Iterator[None]:
    """In `math`, and in these globals, its functions take tensors. Numbers are treated as ever."""

    def either(name: str) -> Callable[..., Any]:
        plain = getattr(math, name)
        return lambda x, *rest: (
            getattr(torch, name)(x) if isinstance(x, Tensor) and not rest else plain(x, *rest)
        )

    stand_ins = {id(getattr(math, name)): either(name) for name in _MATH}
    swapped = [
        (names, key, value)
        for names in (vars(math), *modules)
        for key, value in names.items()
        if id(value) in stand_ins
    ]
    try:
        for names, key, value in swapped:
            names[key] = stand_ins[id(value)]
        yield
    finally:
        for names, key, value in swapped:
            names[key] = value
