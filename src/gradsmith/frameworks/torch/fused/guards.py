"""The key that tells whether a call's values are laid out like an earlier call's, so that its route holds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradsmith.language.config import kernels_enabled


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
