"""Arguments and results without their framework: nested plain values, with `Stored` for each tensor."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsmith.adapters.models import Types
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.language.value import as_float
from gradsmith.tools.model import nested

PLAIN = (type(None), bool, int, float, str)


@dataclasses.dataclass(eq=False)
class Stored:
    """The keys of a tensor's values and, if it is differentiable, of its gradient."""

    key: str
    dtype: str
    grad: str | None = None


class Opaque:
    """A placeholder for a value that a recording cannot hold."""

    def __init__(self, kind: str):
        self.kind = kind


class Fields(dict[Any, Any]):
    """A stand-in for a dataclass whose class is not at hand. Fields are attributes, keys or indices."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, index: Any) -> Any:
        if not isinstance(index, int):
            raise KeyError(index)
        return list(self.values())[index]


def neutral(
    value: Any, tensor: Types, store: Callable[[Any], Any], above: frozenset[int] = frozenset()
) -> Any:
    """`value` in built-in containers, with what `store` gives in place of each tensor."""
    if isinstance(value, tensor):
        return store(value)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in PLAIN:
        return value
    items = nested.items_of(value)
    if items is None or id(value) in above or any(type(key) not in (int, str) for key, _ in items):
        return Opaque(type(value).__name__)
    converted = {key: neutral(item, tensor, store, above | {id(value)}) for key, item in items}
    return _container(_kind_of(value), converted)


def _kind_of(value: Any) -> str:
    if isinstance(value, Fields) or dataclasses.is_dataclass(value):
        return "object"
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(value, "_fields") else "tuple"
    return "dict" if isinstance(value, Mapping) else "list"


def _container(kind: str, items: dict[Any, Any]) -> Any:
    if kind == "namedtuple":
        return collections.namedtuple("Values", list(items), rename=True)(*items.values())
    if kind in ("list", "tuple"):
        return list(items.values()) if kind == "list" else tuple(items.values())
    return {"dict": dict, "object": Fields}[kind](items)


def plain_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's public attributes that are finite numbers, short strings or short lists of numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, bool) or (isinstance(value, str) and len(value) <= 40):
            return value if isinstance(value, bool) else str(value)
        if isinstance(value, numbers.Real) and math.isfinite(as_float(value)):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        is_flat = isinstance(value, list | tuple) and all(
            isinstance(item, numbers.Real) for item in value[:9]
        )
        return [*map(plain, value)] if is_flat and 0 < len(value) <= 8 else None

    found = {name: plain(value) for name, value in attributes.items() if not name.startswith("_")}
    return {name: value for name, value in found.items() if value is not None and name != "training"}


def dtype_class(dtype: str) -> str:
    """The same word for dtypes that code treats alike. A bool mask and a float mask mean other things."""
    return "float" if dtype in FLOAT_DTYPES else "index" if dtype in ("int32", "int64") else dtype


def numbers_in(value: Any, kinds: Types = (int, float)) -> dict[str, Any]:
    """The Python numbers, or other `kinds` of plain value, by path. The fields of a `Stored` are none."""
    return nested.leaves(nested.mapped(value, Stored, lambda path, stored: None), kinds)


def to_json(value: Any) -> Any:
    if isinstance(value, Stored):
        return {"tensor": value.key, "dtype": value.dtype, "grad": value.grad}
    if isinstance(value, Opaque):
        return {"opaque": value.kind}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    items = nested.items_of(value)
    if items is None:
        return value
    kind = _kind_of(value)
    return {
        kind: [to_json(item) if kind in ("list", "tuple") else [key, to_json(item)] for key, item in items]
    }


def from_json(data: Any) -> Any:
    """Raises a ValueError, a TypeError or a KeyError if `data` is malformed."""
    if type(data) in PLAIN:
        return data
    if "tensor" in data:
        return Stored(data["tensor"], data["dtype"], data["grad"])
    ((kind, content),) = dict.items(data)
    if kind in ("opaque", "float"):
        return Opaque(str(content)) if kind == "opaque" else float(content)
    pairs = enumerate(content) if kind in ("list", "tuple") else content
    return _container(kind, {key: from_json(item) for key, item in pairs})
