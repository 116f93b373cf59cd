"""Patches that tell the tracer when code takes something from a tensor without running an operator.

A dispatch mode does not see `numpy`, `tolist` or a size. What they give would become a constant of the
formulas, or decide a branch, though it holds only for the example.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

from torch import Tensor

from gradsmith.adapters.lifting import SCALAR_FIX
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.torch.tools.traces.elements import error
from gradsmith.frameworks.torch.tools.traces.tracer import Tracer


def watch(tracer: Tracer, given: Sequence[Tensor], undo: Undo) -> None:
    """`given` holds the tensors that the traced code starts from."""

    def values(name: str, tensor: Tensor) -> None:
        if (element := tracer.element_of(tensor)) and element.node.leaves:
            action = f"reads a tensor's values outside torch (`{name}`)"
            tracer.note_unseen(error(action, "Compute with torch's operators."))

    def size(name: str, tensor: Tensor) -> None:
        if (element := tracer.element_of(tensor)) and element.mask is not None:
            action = f"counts the elements that a mask selects (`{name}`)"
            tracer.note_unseen(error(action, "Sum the mask, and choose with `torch.where`."))

    def key(_: str, tensor: Tensor) -> None:
        # A number is traced as a tensor, which no dict or set would find.
        if tracer.is_scalar(tensor):
            raise error("looks a scalar up in a dict or a set", SCALAR_FIX)

    def hook(_: str, tensor: Tensor) -> None:
        if tracer.way.is_literal and any(tensor is one for one in given):
            raise error(
                "puts a hook on its input or its parameter, which acts on other modules' gradients too"
            )

    watchers = {
        **dict.fromkeys(("numpy", "tolist", "__array__"), values),
        **dict.fromkeys(("numel", "nelement", "size", "shape", "__len__"), size),
        "__hash__": key,
        "register_hook": hook,
    }
    for name, watcher in watchers.items():
        undo.enter_context(patch.object(Tensor, name, _watched(name, watcher)))


def _watched(name: str, watcher: Callable[[str, Tensor], None]) -> Any:
    """A method or property of tensors, which first tells the watcher, unless torch or we are the caller."""
    plain = getattr(Tensor, name)
    call = plain if callable(plain) else plain.__get__

    def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] not in ("torch", "gradsmith"):
            watcher(name, tensor)
        return call(tensor, *args, **kwargs)

    return watched if callable(plain) else property(watched)
