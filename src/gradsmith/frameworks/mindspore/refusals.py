"""A tensor whose gradient is an error.

MindSpore does not say which gradients a caller wants. But it leaves out the work for those that nobody does,
so a backward that raises as it runs tells the two apart.
"""

from typing import Any, NoReturn

import mindspore as ms
from mindspore import Tensor, nn, ops

from gradsmith.errors import GradsmithError


class Refusal(ms._Function):  # type: ignore[misc]
    """An identity whose backward raises, for PyNative. It runs only for a gradient that is not None."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, message: str) -> Tensor:
        ctx.message = message
        return value

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> NoReturn:
        raise GradsmithError(ctx.message)


class RefusalCell(nn.Cell):  # type: ignore[misc]
    """The same for graphs. The compiler sees no side effect in raising, so it drops an unused backward."""

    def __init__(self, message: str):
        super().__init__()

        def fail(dy: Any) -> NoReturn:
            raise GradsmithError(message)

        def transposed(dy: Any, out: Any, dout: Any) -> Any:
            return (operator(dout),)

        operator = ops.Custom(fail, lambda shape: shape, lambda dtype: dtype, "pyfunc", transposed)
        self.fail = operator

    def construct(self, value: Tensor) -> Tensor:
        return value

    def bprop(self, value: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (self.fail(dout),)
