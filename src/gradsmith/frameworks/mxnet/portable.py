"""The portable path: the source of dialect.py, run on NDArrays or Symbols, on any device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from gradsmith.compiler import source
from gradsmith.compiler.differentiate import why_no_slope
from gradsmith.compiler.graph import Graph, Scan, leaf, substitute, where
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.program import Program
from gradsmith.frameworks.mxnet import dialect, operators
from gradsmith.frameworks.mxnet.extension.library import node_name
from gradsmith.frameworks.mxnet.form import CHANNELS, Axis
from gradsmith.frameworks.mxnet.tensors import TENSOR, Request
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call, Task
from gradsmith.runtime.operands import Shape
from gradsmith.runtime.portable import Portable
from gradsmith.runtime.scans.stepping import Stepper

_BELOW_ONE = 1 - 2.0**-24


def obstacle(request: Request) -> str | None:
    """What built-in operators cannot express, if this call may need it."""
    if request.is_symbolic and request.reduces:
        return f"`{request.program.name}` has a reduction, and Symbols have no shapes"
    programs = request.form.programs() if request.is_symbolic or mx.autograd.is_recording() else ()
    return next(
        filter(None, (why_no_slope(one.graph, frozenset(request.form.wanted)) for one in programs)), None
    )


def reshaped(request: Request) -> list[Any]:
    """The operands, with arrays in the shapes in which they broadcast."""
    if request.is_symbolic:
        return request.values
    return [*map(_reshaped, request.values, request.form.shapes([array.shape for array in request.tensors]))]


def converted(call: Call) -> list[Any]:
    """The operands, with tensors in the compute dtype, and Symbols lined up."""
    form, pairs = call.extra.form, zip(call.values, call.names, strict=False)
    values = [_converted(value, dtype, call.dtypes.compute) if dtype else value for value, dtype in pairs]
    data = [values[form.names.index(name)] for name in form.data] if call.extra.is_symbolic else []
    for name, axis in form.axes if data else ():
        if axis is not None:
            at = form.names.index(name)
            values[at] = _lined_up(values[at], axis, operators.spread(mx.sym, data)[0])
    return values


def noise(call: Call) -> list[Any]:
    """The draws of each of the form's programs."""
    F, draws = _namespace(call.values), []
    for program in call.extra.form.programs() if call.extra.form.follows_mode else [call.program]:
        known = list(call.values)
        for like in program.noise:
            tensors = [known[at] for at in like if isinstance(known[at], TENSOR)]
            ones = F.cast(operators.spread(F, tensors)[0], "float32") if tensors else F.ones((1,))
            # MXNet's generator rounds to float32, and now and then up to 1.
            draw = F.clip(F.random.uniform_like(ones), 0, _BELOW_ONE)
            known.append(F.stop_gradient(F.cast(draw, call.dtypes.compute)))
        draws += known[len(call.values) :]
    return draws


def upstream(call: Call, dy: Any) -> Any:
    """`dy` in the result's shape."""
    F, compute = _namespace(call.values), call.dtypes.compute
    ones, _ = operators.spread(
        F, [F.cast(value, compute) for value in call.values if isinstance(value, TENSOR)]
    )
    if F is mx.nd and call.program.timing:
        ones = mx.nd.ones(call.shape, ones.ctx, compute)  # It may be that of one step.
    if isinstance(dy, TENSOR):
        return F.broadcast_mul(F.cast(dy, compute), ones)
    return operators.constant(ones, compute, dy)


def call(checked: Call, values: Sequence[Any]) -> list[Any]:
    task, form = checked.task, checked.extra.form
    if form.follows_mode:
        # Python's `is_training()` would be frozen into the graph. Dropout changes a 1 only in training.
        values = [*values, mx.sym.cast(mx.sym.Dropout(mx.sym.ones((1,)), p=0.5) != 1, task.compute)]
        task = task.derived(_by_mode(*form.programs()), task.result)
    moving = [at for at in checked.tensor_inputs if checked.names[at] != "bool"]
    return [_round_to(result, task.result) for result in _evaluate(task, values, moving)]


def stepped(
    scan: Scan, values: Sequence[Any], compute: str, step: Callable[[Graph, list[Any]], Sequence[Any]]
) -> list[Any]:
    """A scan's outputs, from a loop that MXNet records. `step` evaluates a graph on arrays."""
    arrays = [value for value in values if isinstance(value, TENSOR)]
    shape = operands.broadcast([array.shape for array in arrays])
    zeros = mx.nd.zeros(operands.one_step(shape, scan.axis), dtype=compute) * -1

    def evaluate(graph: Graph, given: Sequence[Any]) -> list[Any]:
        if graph is not scan.start:
            return list(step(graph, list(given)))
        return [
            mx.nd.broadcast_add(one, zeros)
            if isinstance(one, TENSOR)
            else operators.constant(zeros + 1, compute, one)
            for one in given
        ]

    def split(sequence: Any) -> Any:
        # The gradient of each slice would be as large as the whole sequence.
        return mx.nd.split(sequence, shape[scan.axis], scan.axis)

    def joined(steps: list[Any]) -> Any:
        # With no steps, any empty array will do, if MXNet can take it for a function of the inputs.
        return mx.nd.concat(*steps, dim=scan.axis) if steps else functools.reduce(mx.nd.broadcast_add, arrays)

    return Stepper(scan, evaluate).run(values, shape[scan.axis], joined, split)


def _run(task: Task, values: Sequence[Any]) -> list[Any]:
    if isinstance(task.graph, Scan):
        return stepped(
            task.graph,
            values,
            task.compute,
            lambda graph, given: _run(task.derived(graph, task.compute), given),
        )
    tensors = [at for at, value in enumerate(values) if isinstance(value, TENSOR)]
    return _evaluate(task, values, [at for at in tensors if at not in task.constants])


def _evaluate(task: Task, values: Sequence[Any], moving: Sequence[int]) -> list[Any]:
    """The outputs in the whole shape, ready to be cast to the result's dtype. `moving` get gradients."""
    F, compute = _namespace(values), task.compute
    moving = tuple(moving) if F is mx.sym or mx.autograd.is_recording() else ()
    places = [at for at, value in enumerate(values) if isinstance(value, TENSOR)]
    ones, spread = operators.spread(F, [values[at] for at in places])
    live = dict(zip(places, spread, strict=True))
    with mx.autograd.pause(mx.autograd.is_training()):
        number = functools.partial(operators.constant, ones, compute)
        given = [
            F.stop_gradient(live[at]) if at in live else number(value) for at, value in enumerate(values)
        ]
        results = _function(task.graph, moving)(F, compute, number, *given)
    count = len(task.graph.outputs)
    outputs = []
    for index, value in enumerate(results[:count]):
        is_narrowed_twice = (compute, task.result) == ("float64", "float16")
        value = F.stop_gradient(operators.nearest_half(F, value) if is_narrowed_twice else value)
        for at, slope in zip(moving, results[count + index :: count], strict=True):
            value = operators.with_slope(F, value, live[at], slope)
        outputs.append(value)
    return outputs


def _namespace(values: Sequence[Any]) -> Any:
    return mx.sym if any(isinstance(value, mx.sym.Symbol) for value in values) else mx.nd


def _round_to(tensor: Any, dtype: str) -> Any:
    return _namespace([tensor]).cast(tensor, dtype)


def _converted(tensor: Any, dtype: str, compute: str) -> Any:
    if isinstance(tensor, mx.sym.Symbol) and dtype != "bool":
        # The graph is right for this dtype only. With another, MXNet's error quotes this node's name.
        name = node_name(f"gradsmith_expected_{dtype}_so_cast_the_input_or_hybridize_again")
        tensor = mx.sym.elemwise_mul(tensor, mx.sym.cast(mx.sym.ones_like(tensor), dtype), name=name)
    return tensor if dtype == compute else _round_to(tensor, compute)


@per_graph
def _function(graph: Graph, moving: tuple[int, ...]) -> Any:
    scope = {name: getattr(operators, name) for name in dialect.DIALECT.reserved if hasattr(operators, name)}
    return source.function(
        dialect.with_slopes(graph, moving), dialect.DIALECT, scope, ["F", "dtype", "number"]
    )


@functools.cache
def _by_mode(prediction: Program, training: Program) -> Graph:
    """One graph for both. It takes the operands, each program's noise, and 1 in training."""
    shared = len(prediction.graph.inputs) - len(prediction.noise)
    own = dict(zip(training.graph.inputs[:shared], prediction.graph.inputs, strict=False))
    pairs = zip(substitute(training.graph.outputs, own), prediction.graph.outputs, strict=True)
    flag = leaf("training")
    inputs = (*prediction.graph.inputs, *training.graph.inputs[shared:], flag)
    return Graph(prediction.name, inputs, tuple(where(flag > 0, *pair) for pair in pairs))


def _reshaped(value: Any, shape: Shape) -> Any:
    # Outside NumPy's shape semantics, () means unknown.
    if not isinstance(value, TENSOR) or value.shape == shape or not (shape or mx.is_np_shape()):
        return value
    return mx.nd.reshape_like(value, mx.nd.empty(shape))


def _lined_up(vector: Any, axis: Axis, ones: Any) -> Any:
    """The vector along an axis of the data, in whose shape `ones` is. It works without the data's rank."""
    if axis == CHANNELS:
        return mx.sym.LeakyReLU(mx.sym.negative(ones), mx.sym.negative(vector), act_type="prelu")
    channels = mx.sym.stop_gradient(mx.sym.sum(ones, axis=axis, exclude=True, keepdims=True))
    return mx.sym.reshape_like(vector, channels)


def _sum_to(tensor: Any, shapes: Sequence[Shape]) -> Any:
    """The tensor, summed to the shapes' broadcast. `vjp` takes only one Symbol, which needs no sum."""
    if isinstance(tensor, mx.sym.Symbol):
        return tensor
    shape = operands.broadcast(shapes)
    own = (1,) * (tensor.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(own) if length != tensor.shape[axis]]
    return _reshaped(tensor.sum(axes, keepdims=True) if axes else tensor, shape)


PORTABLE = Portable(_run, _sum_to, _round_to)
