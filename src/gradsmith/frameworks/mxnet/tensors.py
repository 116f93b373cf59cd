"""A request: a call's operands, sorted into tensors and numbers.

It has no shapes. Symbols have none, and the extension asks for them only as MXNet infers them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError, warn
from gradsmith.frameworks.mxnet import hybrid
from gradsmith.frameworks.mxnet.form import Axis, Form
from gradsmith.frameworks.mxnet.options import loses_gradient
from gradsmith.language.config import kernels_enabled
from gradsmith.language.definition import Definition
from gradsmith.runtime import operands

TENSOR = (NDArray, Symbol)
_NUMPY_STYLE = (mx.np.ndarray, mx.sym.np._Symbol)


class Request(NamedTuple):
    form: Form
    program: Program  # prediction's, if the form follows the mode
    values: list[Any]  # for each input and float option, a tensor or a float
    tensors: list[Any]
    numbers: list[float]
    context: Any
    is_symbolic: bool
    is_numpy_style: bool  # the caller uses `mx.np`, whose arrays the classic operators refuse

    @property
    def reduces(self) -> bool:
        """Whether the op has a reduction, in any mode that it may run in."""
        return any(program.reduces for program in self.form.programs())

    def dtype_names(self) -> list[str]:
        return [*map(dtype_name, self.tensors)]

    def styled(self, result: Any) -> Any:
        return result.as_np_ndarray() if self.is_numpy_style else result


def dtype_name(tensor: Any) -> str:
    """The name of the tensor's dtype. A Symbol whose dtype cannot be known yet counts as float32."""
    if isinstance(tensor, Symbol):
        return hybrid.dtype_of(tensor) or "float32"
    dtype = np.dtype(tensor.dtype)
    # MXNet's bfloat16 is a record with one field of that name.
    return str(dtype.names[0] if dtype.names else dtype.name)


def classic(tensor: Any) -> Any:
    return tensor.as_nd_ndarray() if isinstance(tensor, _NUMPY_STYLE) else tensor


def request(
    definition: Definition,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    axes: tuple[tuple[str, Axis], ...] = (),
    follows_mode: bool = False,
) -> Request:
    signature = definition.signature
    # Outside NumPy's shape semantics MXNet's scalars have one axis, which `bind` would refuse in an option.
    scalars = {name: kwargs[name] for name in signature.options if _is_scalar(kwargs.get(name))}
    inputs, options, fixed = signature.bind(args, {**kwargs, **dict.fromkeys(scalars, 0.0)})
    program = definition.program(fixed)
    values: list[Any] = []
    tensors: dict[str, Any] = {}
    numbers: dict[str, float] = {}
    is_numpy_style = False
    for position, value in enumerate((*inputs, *options)):
        name = program.label(position)
        value = scalars.get(name, value)
        if isinstance(value, TENSOR):
            is_numpy_style |= isinstance(value, _NUMPY_STYLE)
            _check_tensor(program, position, value)
            value = tensors[name] = classic(value)
        else:
            value = numbers[name] = operands.number(program, position, value, "mxnet")
        values.append(value)
    context, is_symbolic = _whereabouts(program, tensors)
    form = Form(definition, fixed, tuple(tensors), tuple(numbers), axes, follows_mode, kernels_enabled())
    return Request(
        form, program, values, [*tensors.values()], [*numbers.values()], context, is_symbolic, is_numpy_style
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Symbol) or (isinstance(value, NDArray) and value.shape in ((), (1,)))


def _check_tensor(program: Program, position: int, tensor: Any) -> None:
    if isinstance(tensor, mx.nd.sparse.BaseSparseNDArray):
        raise operands.not_dense(
            program, position, f"a sparse array ({tensor.stype})", '`.tostype("default")`'
        )
    if position >= program.arity and isinstance(tensor, NDArray) and tensor.grad is not None:
        raise operands.option_needs_gradient(program, position)
    if position >= program.arity and loses_gradient(classic(tensor)):
        warn(
            f"{operands.describe(program, position)} is computed from something that may be learned, and "
            f"options pass no gradient back.\nMake `{program.label(position)}` a positional input, or put it "
            f"in `F.stop_gradient`."
        )


def _whereabouts(program: Program, tensors: dict[str, Any]) -> tuple[Any, bool]:
    """The context, and whether the tensors are Symbols."""
    contexts = {name: tensor.ctx for name, tensor in tensors.items() if isinstance(tensor, NDArray)}
    if not contexts:
        # Gluon makes the data's context current while it builds a graph.
        return mx.current_context(), bool(tensors)
    if len(contexts) < len(tensors):
        raise GradsmithError(
            f"`{program.name}` got both NDArrays and Symbols.\n"
            f"In `hybrid_forward`, take every tensor from the arguments, or make it a Parameter."
        )
    first, *others = contexts.values()
    if any(not _same_device(first, other) for other in others):
        listed = ", ".join(f"`{name}` on {context}" for name, context in contexts.items())
        raise GradsmithError(f"`{program.name}` got tensors on several devices: {listed}.\nMove them to one.")
    return first, False


def is_cpu(context: Any) -> bool:
    """Pinned and shared memory, which data loaders hand out, count too."""
    return bool(context.device_type != "gpu")


def _same_device(a: Any, b: Any) -> bool:
    return bool(a == b) or (is_cpu(a) and is_cpu(b) and a.device_type != b.device_type)
