"""Bounds what is kept by shape, since shapes may never repeat. Kernels are not kept by shape."""

from typing import Any, TypeVar

T = TypeVar("T")
_KEPT = 256


def keep(cache: dict[Any, T], key: Any, value: T) -> T:
    if len(cache) >= _KEPT:
        cache.clear()
    cache[key] = value
    return value
