"""`gs.Param` and `gs.Buffer`: descriptions of the tensors that a layer owns, in no framework's terms."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsmith.errors import GradsmithError

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Description:
    """A tensor that a layer is to own. Its dtype is a float's name, or None for the framework's default."""

    def __init__(self, value: Any, shape: int | Sequence[int] | None, axis: int | None, dtype: Any):
        self._kind = f"`gs.{type(self).__name__}`"
        self._value = self._array(value, shape)
        self._dtype = self._dtype_name(dtype)
        self._axis = self._checked_axis(axis)

    def _array(self, value: Any, shape: int | Sequence[int] | None) -> NDArray[np.float64]:
        try:
            plain = value.asnumpy() if hasattr(value, "asnumpy") else value
            # Through a list, which a tensor on any device and of any dtype can give.
            array = np.array(plain.tolist() if hasattr(plain, "tolist") else plain)
        except (TypeError, ValueError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise GradsmithError(
                f"{self._kind} cannot start from this `{type(value).__name__}`.\n"
                f"Pass a real number, or a list or array of them."
            )
        try:
            return np.array(array if shape is None else np.broadcast_to(array, shape), dtype=np.float64)
        except (TypeError, ValueError):
            raise GradsmithError(
                f"{self._kind} cannot fill `shape={shape!r}` from a value of shape {array.shape}.\n"
                f"Pass an int or a tuple of ints that the value broadcasts to."
            ) from None

    def _dtype_name(self, dtype: Any) -> str | None:
        if dtype is None:
            return None
        # Every framework's dtype has its name in its text, as in `torch.float16` and `Float16`.
        found = re.search(r"\bb?float(16|32|64)\b", str(dtype).lower())
        if found is None or found[0] not in FLOAT_DTYPES:
            raise GradsmithError(
                f"{self._kind} got `dtype={dtype!r}`.\nUse one of {', '.join(FLOAT_DTYPES)}."
            )
        return found[0]

    def _checked_axis(self, axis: int | None) -> int | None:
        if axis is None:
            if self._value.ndim == 1 and self._value.size > 1:
                raise GradsmithError(
                    f"{self._kind} is a vector of {self._value.size} elements, and has no `axis`.\n"
                    f"Say where it lines up with the data: `axis=1` for channels first, `axis=-1` for last."
                )
            return None
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise GradsmithError(f"{self._kind} got `axis={axis!r}`.\nPass an int.")
        if self._value.ndim > 1:
            raise GradsmithError(
                f"{self._kind} has shape {self._value.shape}, and `axis` is only for a vector.\n"
                f"Leave `axis` out: with several axes it broadcasts as in NumPy."
            )
        return int(axis)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self._value.shape}, axis={self._axis})"


class Param(Description):
    """A learnable input of a layer. A vector of several elements needs the data's `axis` that it lies on."""

    __module__ = "gradsmith"

    def __init__(
        self,
        init: Any,
        *,
        shape: int | Sequence[int] | None = None,
        axis: int | None = None,
        dtype: Any = None,
    ):
        super().__init__(init, shape, axis, dtype)


class Buffer(Description):
    """An input or float option of a layer that is not learned. If `persistent`, checkpoints hold it."""

    __module__ = "gradsmith"

    def __init__(self, value: Any, *, axis: int | None = None, dtype: Any = None, persistent: bool = True):
        super().__init__(value, None, axis, dtype)
        self._persistent = bool(persistent)
