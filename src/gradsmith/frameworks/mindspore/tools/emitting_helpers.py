"""The helpers of a module emitted for MindSpore. gradsmith copies them as text, and never imports this."""

import numbers
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from gradsmith.frameworks.mindspore.operators import _constant


def dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor) else None


@ms.constexpr  # type: ignore[untyped-decorator]
def dtypes_for(*dtypes: Any) -> tuple[Any, Any]:
    """The dtypes of the arithmetic and of the result."""
    floats = [dtype for dtype in dtypes if dtype is not None and _is_float(dtype)]
    return (ms.float64 if ms.float64 in floats else ms.float32), (floats[0] if floats else ms.float32)


@ms.constexpr  # type: ignore[untyped-decorator]
def _is_float(dtype: Any) -> bool:
    if dtype in (ms.complex64, ms.complex128):
        raise TypeError("Expected a real tensor, and got a complex one.")
    return dtype in (ms.float16, ms.bfloat16, ms.float32, ms.float64)


def as_input(value: Any, compute: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return _scalar(value, compute)
    return value if _is_float(value.dtype) else ops.cast(value, compute)


def as_option(value: Any, compute: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return _scalar(value, compute)
    if value.ndim > 0 or (isinstance(value, ms.Parameter) and _is_learned(value)):
        raise ValueError("An option must be a scalar that needs no gradient.")
    return ops.cast(value, compute)


@ms.constexpr(reuse_result=False, check=False)  # type: ignore[untyped-decorator]
def _is_learned(parameter: Any) -> bool:
    """Whether a Parameter needs a gradient. This runs as Python, since a graph cannot tell."""
    return bool(getattr(parameter, "requires_grad", False))


@ms.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def _scalar(value: Any, dtype: Any) -> Tensor:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"Expected a tensor or a number, and got {value!r}.")
    return _constant(repr(float(value)), dtype)


@ms.constexpr  # type: ignore[untyped-decorator]
def _refuse() -> None:
    raise NotImplementedError("This op has first-order gradients only.")


def _refusing_bprop(value: Any, other: Any, out: Any, dout: Any) -> Any:
    return _refuse(), other


class _FirstOrderSeal(ops.Primitive):  # type: ignore[misc]
    """MindSpore's own no-op, with a derivative that raises. Unlike a Cell, it outlasts inlining."""

    def __init__(self) -> None:
        super().__init__("Depend")
        self.add_prim_attr("first_order_seal", True)

    def get_bprop(self) -> Callable[..., Any]:
        return _refusing_bprop


class _FirstOrder(nn.Cell):  # type: ignore[misc]
    """A Cell that returns a gradient as it is, and raises if that is differentiated by `source`."""

    def __init__(self) -> None:
        super().__init__()
        self.seal = _FirstOrderSeal()

    def construct(self, gradient: Tensor, source: Tensor) -> Tensor:
        return self.seal(gradient, source)

    def bprop(self, gradient: Tensor, source: Tensor, out: Tensor, dout: Tensor) -> Any:
        return _refuse(), source


first_order = _FirstOrder()


def rounded_for_one_input(x: Tensor, dtype: Any) -> Tensor:
    return ops.cast(x, dtype)


def sum_to_for_one_input(x: Tensor, shape: Any) -> Tensor:
    return x
