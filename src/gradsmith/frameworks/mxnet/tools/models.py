"""How `gs.diff` reads a Gluon Block. A member's tensor is its Parameter."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from gradsmith.adapters.models import Around, Member, overridden, wrapped

MODEL = mx.gluon.Block
TENSOR = mx.nd.NDArray


def check(model: Any, user: str) -> None:
    """Any Block will do: a hybridized one runs as Python for the time being."""


def children(block: Any) -> dict[str, Any]:
    return dict(block._children)


def members(block: Any) -> Iterator[Member]:
    for name, parameter in block._reg_params.items():
        yield Member(name, parameter, True, parameter.grad_req != "null")


def is_ready(parameter: Any) -> bool:
    """False while its shape waits to be inferred from the data."""
    return parameter._data is not None


def dtype_of(tensor: Any) -> str:
    return str(np.dtype(tensor.dtype))


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape or ())


def to_numpy(tensor: Any) -> NDArray[Any]:
    values: NDArray[Any] = tensor.asnumpy()
    return values.astype(np.float32) if values.dtype == np.float16 else values


def backward_pass() -> None:
    """MXNet calls no Block during backward."""


def eagerly() -> AbstractContextManager[Any]:
    return nullcontext()


@contextmanager
def intercepted(block: Any, around: Around) -> Iterator[None]:
    with overridden(vars(block), "_active", False), wrapped(block, "forward", around):
        yield
