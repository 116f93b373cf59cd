"""The operands of a call: real tensors in PyNative, and symbols while a graph is compiled."""

import contextlib
import io
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime.operands import Shape
from gradsmith.runtime.route import BITS, NUMBER, Spec

DTYPES = {name: getattr(ms, name) for name in (*FLOAT_DTYPES, "uint8")}


@dataclass(frozen=True)
class Symbol:
    """A tensor of the graph that is being compiled, or a number that it reads at run time."""

    # The language tells a framework's tensor by the module of its type.
    __module__ = "mindspore"

    expression: str  # in generated source
    shape: Shape = ()
    dtype: str = NUMBER
    value: float | None = None  # a number's present value, if that is known
    is_learned: bool = False
    is_held: bool = False  # by a layer, and so not computed from anything


def name_of(dtype: Any) -> str:
    return str(dtype).lower()


def is_learned(value: Any) -> bool:
    """Whether it is a learnable Parameter. In PyNative any argument of `ms.grad` also requires grad."""
    if isinstance(value, Symbol):
        return value.is_learned
    return isinstance(value, Parameter) and bool(value.requires_grad)


def stored(spec: Spec) -> Spec:
    """The layout of the tensor that holds a value. It differs only for bits."""
    return Spec((spec.bytes,), "uint8") if spec.dtype == BITS else spec


def _get_past_first_scalar() -> None:
    """Under NumPy 2, the first operation of MindSpore 2.10 on a Python scalar fails, once in a process."""
    with contextlib.suppress(SystemError), contextlib.redirect_stderr(io.StringIO()):
        ops.mul(Tensor(np.ones((), np.float32)), 2.0)


_get_past_first_scalar()
