"""The operands of a call, checked: real tensors in PyNative, and symbols while a graph is compiled."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore.tasks import NUMBER, Spec, Task, broadcast
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime import operands
from gradsmith.runtime.operands import Shape

DTYPES = {name: getattr(ms, name) for name in (*FLOAT_DTYPES, "uint8")}
_DYNAMIC_RANK = (-2,)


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
    """PyNative marks every argument of a differentiated function as requiring grad, so only these tell."""
    if isinstance(value, Symbol):
        return value.is_learned
    return isinstance(value, Parameter) and bool(value.requires_grad)


class Call:
    """It holds no tensor, so it keeps none alive. `specs` has the noise too, and integers as floats."""

    def __init__(self, program: Program, given: Sequence[Any]):
        self.program = program
        specs = [_spec(program, position, value) for position, value in enumerate(given)]
        self.dtypes = operands.dtypes(program, [None if s.dtype == NUMBER else s.dtype for s in specs])
        self.specs = [
            s if s.dtype == NUMBER else Spec(s.shape, self.dtypes.of_gradient(s.dtype)) for s in specs
        ]
        # The positions of the integer and bool tensors, which have to be converted.
        self.integers = [position for position, spec in enumerate(specs) if spec != self.specs[position]]
        self.wanted = frozenset(i for i in range(program.arity) if specs[i].dtype != NUMBER)
        self.tensor_options = [i for i in range(program.arity, len(specs)) if specs[i].dtype in FLOAT_DTYPES]
        try:
            self.shape = broadcast([spec.shape for spec in specs])
        except ValueError:
            raise operands.not_broadcastable(program, [spec.shape for spec in specs]) from None
        drawn = program.with_noise([spec.shape for spec in specs], broadcast)[len(specs) :]
        self.specs += [Spec(shape, self.dtypes.compute) for shape in drawn]

    def task(self, *, fused: bool, result: str | None = None) -> Task:
        output = Spec(self.shape, result or self.dtypes.result)
        return Task(self.program.graph, self.specs, [output], self.shape, self.dtypes.compute, fused)

    def check_dy(self, dy: Any) -> None:
        if isinstance(dy, int | float):
            return
        with contextlib.suppress(ValueError):
            is_real = isinstance(dy, Tensor | Symbol) and "complex" not in name_of(dy.dtype)
            if is_real and broadcast([dy.shape, self.shape]) == self.shape:
                return
        raise operands.wrong_dy(self.program, dy, self.shape)


def _spec(program: Program, position: int, value: Any) -> Spec:
    if isinstance(value, ms.COOTensor | ms.CSRTensor):
        raise GradsmithError(f"{operands.describe(program, position)} is sparse.\nCall `.to_dense()` first.")
    if not isinstance(value, Tensor | Symbol):
        operands.number(program, position, value, "mindspore")
        return Spec((), NUMBER)
    if value.shape == _DYNAMIC_RANK:
        raise GradsmithError(
            f"{operands.describe(program, position)} has a dynamic rank.\n"
            f"Give it a fixed number of axes, whose sizes may be None."
        )
    if position >= program.arity and is_learned(value):
        raise operands.option_needs_gradient(program, position)
    return Spec(value.shape, name_of(value.dtype))


def _get_past_first_scalar() -> None:
    """Under NumPy 2, the first operation of MindSpore 2.10 on a Python scalar fails, once in a process."""
    with contextlib.suppress(SystemError), contextlib.redirect_stderr(io.StringIO()):
        ops.mul(Tensor(np.ones((), np.float32)), 2.0)


_get_past_first_scalar()
