"""A patch of `math` that lets `math.sqrt(alpha)` stay a formula while `alpha` is traced as a tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.adapters.undo import Undo

_MATH = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos", "tan", "atan", "erf")


def tensors_in_math(modules: Sequence[dict[str, Any]], undo: Undo) -> None:
    """In `math`, and in these globals, its functions take tensors. Numbers are treated as ever."""

    def either(name: str) -> Callable[..., Any]:
        plain = getattr(math, name)
        return lambda x, *rest: (
            getattr(torch, name)(x) if isinstance(x, Tensor) and not rest else plain(x, *rest)
        )

    stand_ins = {id(getattr(math, name)): either(name) for name in _MATH}
    for names in (vars(math), *modules):
        for key, value in list(names.items()):
            if id(value) in stand_ins:
                undo.override(names, key, stand_ins[id(value)])
