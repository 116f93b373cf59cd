"""Patches that let a number stay a formula in plain Python, while it is traced as a 0-d tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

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


def tensors_as_items(is_traced: Callable[[Tensor], bool], undo: Undo) -> None:
    """`item` gives a traced scalar as a tensor again, and `torch.tensor([scalar])` keeps it traced."""
    plain_item, plain_tensor = Tensor.item, torch.tensor

    def item(tensor: Tensor) -> Any:
        if not is_traced(tensor):
            return plain_item(tensor)
        return tensor.detach().reshape(()).to(torch.float64 if tensor.is_floating_point() else torch.int64)

    def tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(data, list | tuple) and len(data) == 1 and isinstance(data[0], Tensor):
            data = data[0].reshape(1) if is_traced(data[0]) else data
        return plain_tensor(data, *args, **kwargs)

    undo.override(vars(torch), "tensor", tensor)
    undo.enter_context(patch.object(Tensor, "item", item))
