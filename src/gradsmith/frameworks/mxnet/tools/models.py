"""The part that MXNet's adapters have in common: conversions, seeding and reading a Gluon Block."""

from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np

from gradsmith import adapters
from gradsmith.adapters.models import Around, Array, Member, wrap
from gradsmith.adapters.undo import Undo


class Interceptor(adapters.Interceptor):
    """MXNet's arrays and Blocks, as every tool reads them. A member's tensor is its Parameter."""

    tensor_type = mx.nd.NDArray

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        make = mx.np.array if isinstance(like, mx.np.ndarray) or mx.is_np_array() else mx.nd.array
        return make(np.array(array, dtype), ctx=None if like is None else like.ctx, dtype=dtype)

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def is_module(self, value: object) -> bool:
        return isinstance(value, mx.gluon.Block)

    def children(self, block: Any) -> dict[str, Any]:
        return dict(block._children)

    def members(self, block: Any) -> Iterator[Member]:
        for name, parameter in block._reg_params.items():
            yield Member(name, parameter, True, parameter.grad_req != "null")

    def is_ready(self, parameter: Any) -> bool:
        return parameter._data is not None

    def to_numpy(self, tensor: Any) -> Array:
        values: Array = tensor.asnumpy()
        return values.astype(np.float32) if values.dtype == np.float16 else values

    def intercept(self, block: Any, around: Around, undo: Undo) -> None:
        # A hybridized Block runs as Python for the time being.
        undo.override(vars(block), "_active", False)
        wrap(block, "forward", around, undo)
