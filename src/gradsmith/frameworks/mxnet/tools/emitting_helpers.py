"""The helpers of a module emitted for MXNet. gradsmith copies them as text, and never imports this."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np

from gradsmith.frameworks.mxnet.hybrid import dtype_of
from gradsmith.frameworks.mxnet.operators import constant, nearest_half, spread, with_slope

_TENSOR = (mx.nd.NDArray, mx.sym.Symbol)


class Operands:
    """A call's inputs and options: floats, and NDArrays or Symbols in the dtype of the arithmetic."""

    def __init__(self, inputs: list[Any], options: dict[str, Any]):
        dtypes = {i: _dtype_name(value) for i, value in enumerate(inputs) if isinstance(value, _TENSOR)}
        if not dtypes:
            raise TypeError("At least one input must be an NDArray or a Symbol.")
        self.F = mx.sym if isinstance(inputs[min(dtypes)], mx.sym.Symbol) else mx.nd
        self.moving = [position for position, dtype in dtypes.items() if dtype.startswith("float")]
        self.compute = "float64" if "float64" in dtypes.values() else "float32"
        self.result = dtypes[self.moving[0]] if self.moving else "float32"
        for name, value in options.items():
            if isinstance(value, mx.nd.NDArray) and (value.size != 1 or value.grad is not None):
                raise ValueError(f"Option `{name}` must be a scalar that needs no gradient.")
        self.values = [self._converted(value) for value in (*inputs, *options.values())]

    def tensors(self) -> dict[int, Any]:
        return {i: value for i, value in enumerate(self.values) if isinstance(value, _TENSOR)}

    def _converted(self, value: Any) -> Any:
        if isinstance(value, numbers.Real):
            return float(value)
        if not isinstance(value, _TENSOR):
            raise TypeError(f"Expected an NDArray, a Symbol or a number, and got {value!r}.")
        dtype = _dtype_name(value)
        if self.F is mx.sym and dtype != "bool":
            # The graph is right for this dtype only, and this makes it fail with another.
            value = mx.sym.elemwise_mul(value, mx.sym.cast(mx.sym.ones_like(value), dtype))
        return value if dtype == self.compute else self.F.cast(value, self.compute)


def _dtype_name(tensor: Any) -> str:
    """The name of a tensor's dtype. For a Symbol that has none yet, it is MXNet's default."""
    if isinstance(tensor, mx.sym.Symbol):
        return dtype_of(tensor) or "float32"
    return str(np.dtype(tensor.dtype).name)


def _one(operands: Operands) -> Any:
    """A scalar on the operands' device."""
    F = operands.F
    return F.stop_gradient(F.ones_like(F.sum(next(iter(operands.tensors().values())))))


def draw(operands: Operands, likes: Sequence[Sequence[int]]) -> None:
    """Adds uniform noise for each of `likes`, in the shape of the operands at those positions."""
    F = operands.F
    for like in likes:
        tensors = [tensor for position, tensor in operands.tensors().items() if position in like]
        ones = F.cast(spread(F, tensors or [_one(operands)])[0], "float32")
        # MXNet's generator rounds to float32, and now and then up to 1.
        noise = F.clip(F.random.uniform_like(ones), 0, 1 - 2.0**-24)
        operands.values.append(F.stop_gradient(F.cast(noise, operands.compute)))


def run(operands: Operands, forward: Callable[..., Any], slopes: Callable[..., Any]) -> Any:
    """`forward` of the operands. `slopes` gives that of each result by the first input, and so on."""
    F, tensors = operands.F, operands.tensors()
    ones, in_full = spread(F, list(tensors.values()))
    live = dict(zip(tensors, in_full, strict=True))
    moving = operands.moving if F is mx.sym or mx.autograd.is_recording() else []
    with mx.autograd.pause(mx.autograd.is_training()):
        number = partial(constant, ones, operands.compute)
        given = [F.stop_gradient(live[i]) if i in live else number(x) for i, x in enumerate(operands.values)]
        values = forward(F, operands.compute, number, *given)
        values = [_narrowed(F, value, operands.compute, operands.result) for value in values]
        found: Any = slopes(F, operands.compute, number, *given) if moving else None
    results = []
    for index, value in enumerate(values):
        value = F.stop_gradient(value)
        for position in moving:
            value = with_slope(F, value, live[position], found[position * len(values) + index])
        results.append(F.cast(value, operands.result))
    return results


def _narrowed(F: Any, value: Any, compute: str, result: str) -> Any:
    return nearest_half(F, value) if (compute, result) == ("float64", "float16") else value


def run_custom(operands: Operands, kind: str, results: int) -> Any:
    """The CustomOp that is registered as `kind`, on the operands.

    In MXNet 1.9.1 a CustomOp gives wrong results if an operand or `dy` reaches it in the MKLDNN layout of a
    convolution. An operator that can work in place, such as `* 1`, keeps that layout. `stack`, and the
    backward of `split`, cannot: they copy. Their leading axis of length 1 does not change what broadcasts.
    """
    F, compute = operands.F, operands.compute
    tensors = [
        constant(_one(operands), compute, value) if isinstance(value, float) else value
        for value in operands.values
    ]
    made = F.Custom(*(F.stack(tensor) for tensor in tensors), op_type=kind, result=operands.result)
    values = [made[index] for index in range(results)] if results > 1 else [made]
    return [F.cast(F.split(y, num_outputs=1, axis=0, squeeze_axis=True), operands.result) for y in values]


def register(
    kind: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    count: int,
    results: int,
    saved: Sequence[int],
) -> None:
    """Registers a CustomOp of `count` operands. `backward` reads those at `saved`."""

    def evaluate(formula: Callable[..., Any], like: Any, *arguments: Any) -> Any:
        dtype = np.dtype(like.dtype).name
        one = mx.nd.ones((1,), like.context, dtype)
        return formula(mx.nd, dtype, partial(constant, one, dtype), *arguments)

    class Operator(mx.operator.CustomOp):  # type: ignore[misc]
        def __init__(self, result: str):
            self.result = result

        def forward(self, is_train: Any, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
            values = evaluate(forward, out_data[0], *in_data)
            for out, request, value in zip(out_data, req, values, strict=True):
                value = _narrowed(mx.nd, value, _dtype_name(out), self.result)
                self.assign(out, request, mx.nd.broadcast_add(value, mx.nd.ones_like(out) * -0.0))

        def backward(
            self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
        ) -> None:
            shapes = [array.shape for array in in_grad]
            found = evaluate(backward, out_grad[0], shapes, *out_grad, *(in_data[i] for i in saved))
            found += [None] * (count - len(found))
            for out, request, gradient in zip(in_grad, req, found, strict=True):
                self.assign(out, request, 0 if gradient is None else gradient)

    @mx.operator.register(kind)
    class Properties(mx.operator.CustomOpProp):  # type: ignore[misc]
        def __init__(self, result: str):
            super().__init__()
            self.result = result

        def list_arguments(self) -> list[str]:
            return [f"operand{position}" for position in range(count)]

        def list_outputs(self) -> list[str]:
            return [f"result{index}" for index in range(results)]

        def infer_shape(self, shapes: Any) -> Any:
            return shapes, [np.broadcast_shapes(*map(tuple, shapes))] * results, []

        def create_operator(self, context: Any, shapes: Any, dtypes: Any) -> Operator:
            return Operator(self.result)


def alike(*arrays: Any) -> list[Any]:
    return spread(mx.nd, arrays)[1]


def sum_to(term: Any, like: Any, *shapes: Sequence[int]) -> Any:
    """`term`, in the shape of `like`, summed to the shape that `shapes` broadcast to."""
    term, shape = alike(term, like)[0], np.broadcast_shapes(*shapes)
    padded = (1,) * (term.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != term.shape[axis]]
    return (term.sum(axes) if axes else term).reshape(shape)


def in_mode(op: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
    """`op` with `training` as the mode is at each call, which Python's `is_training()` would freeze."""
    if not any(isinstance(value, mx.sym.Symbol) for value in inputs):
        return op(*inputs, **options, training=bool(mx.autograd.is_training()))
    # Dropout changes a 1 only in training.
    flag = mx.sym.Dropout(mx.sym.ones((1,)), p=0.5) != 1

    def choose(trained: Any, predicted: Any) -> Any:
        if isinstance(trained, tuple):
            return tuple(map(choose, trained, predicted))
        if not isinstance(trained, mx.sym.Symbol):
            return trained
        ones = mx.sym.stop_gradient(mx.sym.cast(mx.sym.ones_like(trained), "float32"))
        return mx.sym.where(mx.sym.broadcast_mul(ones, flag), trained, predicted)

    # The inputs are switched too, so that no gradient comes from the mode that is off.
    held = [mx.sym.stop_gradient(x) if isinstance(x, mx.sym.Symbol) else x for x in inputs]
    return choose(
        op(*map(choose, inputs, held), **options, training=True),
        op(*map(choose, held, inputs), **options, training=False),
    )


def _narrowed_for_one_input(F: Any, value: Any, compute: str, result: str) -> Any:
    return value


def own(block: Any, name: str, values: Any, is_learned: bool) -> None:
    """Gives the block a Parameter that starts with these values. Its checkpoints hold it under `name`."""
    values = np.atleast_1d(values)
    start = mx.init.Constant(mx.nd.array(values, dtype=values.dtype))
    # MXNet has no empty Parameter.
    if values.size:
        parameter = block.params.get(
            name, shape=values.shape, dtype=values.dtype, init=start, differentiable=is_learned
        )
        setattr(block, name, parameter)
