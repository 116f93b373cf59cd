"""The portable path: runs the source of dialect.py on NDArrays or Symbols, on any device."""

import functools
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from gradsmith.compiler import source
from gradsmith.compiler.differentiate import Stage, differentiate, nonlinear_rule
from gradsmith.compiler.graph import Graph, leaf, substitute, where
from gradsmith.compiler.program import Program
from gradsmith.frameworks.mxnet import dialect, operators
from gradsmith.frameworks.mxnet.extension import schedule
from gradsmith.frameworks.mxnet.extension.library import node_name
from gradsmith.frameworks.mxnet.form import CHANNELS, Axis
from gradsmith.frameworks.mxnet.tensors import TENSOR, Call
from gradsmith.runtime import operands
from gradsmith.runtime.operands import Shape

_BELOW_ONE = 1 - 2.0**-24


def obstacle(this: Call) -> str | None:
    """The op whose rule built-in operators cannot express, if this call may need it."""
    positions = frozenset(schedule.wanted(this.form))
    for program in this.form.programs() if _may_need_gradients(this) else ():
        key = ("mxnet obstacle", positions)
        if key not in program.graph.cache:
            program.graph.cache[key] = nonlinear_rule(program.graph, positions)
        if program.graph.cache[key] is not None:
            return str(program.graph.cache[key])
    return None


def call(this: Call) -> Any:
    run = _Run(this)
    with _on_device(this):
        values = run.operands()
        graph = this.program.graph
        noise = [draw for program in this.form.programs() for draw in run.noise(program, values)]
        if this.form.follows_mode:
            graph = _by_mode(*this.form.programs())
            noise.append(run.is_training())
        (result,) = run.evaluate(graph, [*values, *noise], run.wanted, run.dtypes.result)
        return run.F.cast(result, run.dtypes.result)


def vjp(this: Call, dy: Any) -> tuple[Any, ...]:
    """For Symbols, only of a single tensor: nothing can be summed without shapes."""
    run, program = _Run(this), this.program
    with _on_device(this):
        values = run.operands()
        values += run.noise(program, values)
        shapes: list[Shape] = [(1,) if isinstance(value, TENSOR) else () for value in values]
        if not this.is_symbolic:
            shapes = operands.with_noise(program, this.form.shapes([array.shape for array in this.tensors]))
        usage = operands.usage(schedule.wanted(this.form), shapes, operands.result_shape(program, shapes))
        backward = differentiate(program.graph, usage)
        constants = set(program.graph.inputs[program.arity :])

        def run_stage(stage: Stage, inputs: list[Any]) -> list[Any]:
            pairs = enumerate(zip(stage.graph.inputs, inputs, strict=True))
            moving = [
                at for at, (node, value) in pairs if isinstance(value, TENSOR) and node not in constants
            ]
            results = run.evaluate(stage.graph, inputs, moving, run.dtypes.compute)
            if this.is_symbolic:
                return results
            return [
                _sum_to(result, np.broadcast_shapes(*(shapes[at] for at in like)))
                for result, (_, like) in zip(results, stage.sums, strict=True)
            ]

        known = {
            backward.dys[0]: run.upstream(dy, values),
            **dict(zip(program.graph.inputs, values, strict=True)),
        }
        gradients = backward.run(known, run_stage)[: program.arity]
        return tuple(
            None if gradient is None else this.styled(run.F.cast(gradient, run.dtypes.of_gradient(dtype)))
            for gradient, dtype in zip(gradients, run.names, strict=False)
        )


def _on_device(this: Call) -> Any:
    """A copy, because a Context that is entered twice stays current for good in MXNet 1.9.1."""
    return mx.Context(this.context)


def _may_need_gradients(this: Call) -> bool:
    return this.is_symbolic or bool(mx.autograd.is_recording())


class _Run:
    def __init__(self, this: Call):
        self._call = this
        self.F = mx.sym if this.is_symbolic else mx.nd
        names = this.dtype_names()
        self.dtypes = this.form.dtypes(names)
        self.names = this.form.by_operand(names, None)
        self.wanted = [at for at in schedule.wanted(this.form) if self.names[at] != "bool"]

    def operands(self) -> list[Any]:
        """The inputs and float options, with tensors in the compute dtype and lined up."""
        this, form = self._call, self._call.form
        values = [
            value if dtype is None else self._converted(value, dtype)
            for value, dtype in zip(this.values, self.names, strict=True)
        ]
        if not this.is_symbolic:
            shapes = form.shapes([array.shape for array in this.tensors])
            operands.result_shape(this.program, shapes)
            return [_reshaped(value, shape) for value, shape in zip(values, shapes, strict=True)]
        names = form.names
        data = [values[names.index(name)] for name in form.data]
        for name, axis in form.axes if data else ():
            if axis is not None:
                at = names.index(name)
                values[at] = _lined_up(values[at], axis, operators.spread(mx.sym, data)[0])
        return values

    def _converted(self, tensor: Any, dtype: str) -> Any:
        if self._call.is_symbolic:
            # The graph is right for this dtype only. With another, MXNet's error quotes this node's name.
            name = node_name(f"gradsmith_expected_{dtype}_so_cast_the_input_or_hybridize_again")
            if dtype != "bool":
                tensor = mx.sym.elemwise_mul(tensor, mx.sym.cast(mx.sym.ones_like(tensor), dtype), name=name)
        return tensor if dtype == self.dtypes.compute else self.F.cast(tensor, self.dtypes.compute)

    def noise(self, program: Program, values: Sequence[Any]) -> list[Any]:
        F, known = self.F, list(values)
        for like in program.noise:
            tensors = [known[at] for at in like if isinstance(known[at], TENSOR)]
            ones = F.cast(operators.spread(F, tensors)[0], "float32") if tensors else F.ones((1,))
            # MXNet's generator rounds to float32, and now and then up to 1.
            draw = F.clip(F.random.uniform_like(ones), 0, _BELOW_ONE)
            known.append(F.stop_gradient(F.cast(draw, self.dtypes.compute)))
        return known[len(values) :]

    def is_training(self) -> Any:
        """Python's `is_training()` would be frozen into the graph. Dropout changes a 1 only in training."""
        return mx.sym.cast(mx.sym.Dropout(mx.sym.ones((1,)), p=0.5) != 1, self.dtypes.compute)

    def upstream(self, dy: Any, values: Sequence[Any]) -> Any:
        """`dy` in the result's shape."""
        ones, _ = operators.spread(self.F, [value for value in values if isinstance(value, TENSOR)])
        if isinstance(dy, TENSOR):
            return self.F.broadcast_mul(self.F.cast(dy, self.dtypes.compute), ones)
        return operators.constant(ones, self.dtypes.compute, float(dy))

    def evaluate(self, graph: Graph, values: Sequence[Any], moving: Sequence[int], dtype: str) -> list[Any]:
        """The outputs in the whole shape, ready to be cast to `dtype`. Inputs at `moving` get gradients."""
        F, compute = self.F, self.dtypes.compute
        moving = tuple(moving) if _may_need_gradients(self._call) else ()
        places = [at for at, value in enumerate(values) if isinstance(value, TENSOR)]
        ones, spread = operators.spread(F, [values[at] for at in places])
        live = dict(zip(places, spread, strict=True))
        with mx.autograd.pause(mx.autograd.is_training()):
            number = functools.partial(operators.constant, ones, compute)
            given = [
                F.stop_gradient(live[at]) if at in live else number(value) for at, value in enumerate(values)
            ]
            results = _function(graph, moving)(F, compute, number, *given)
        count = len(graph.outputs)
        outputs = []
        for index, value in enumerate(results[:count]):
            is_narrowed_twice = (compute, dtype) == ("float64", "float16")
            value = F.stop_gradient(operators.nearest_half(F, value) if is_narrowed_twice else value)
            for at, slope in zip(moving, results[count + index :: count], strict=True):
                value = operators.with_slope(F, value, live[at], slope)
            outputs.append(value)
        return outputs


def _function(graph: Graph, moving: tuple[int, ...]) -> Any:
    key = ("mxnet", moving)
    if key not in graph.cache:
        scope = {
            name: getattr(operators, name) for name in dialect.DIALECT.reserved if hasattr(operators, name)
        }
        graph.cache[key] = source.function(
            dialect.with_slopes(graph, moving), dialect.DIALECT, scope, ["F", "dtype", "number"]
        )
    return graph.cache[key]


@functools.cache
def _by_mode(prediction: Program, training: Program) -> Graph:
    """One graph for both. It takes the operands, each program's noise, and 1 in training."""
    shared = len(prediction.graph.inputs) - len(prediction.noise)
    own = dict(zip(training.graph.inputs[:shared], prediction.graph.inputs, strict=False))
    (trained,) = substitute(training.graph.outputs, own)
    flag = leaf("training")
    inputs = (*prediction.graph.inputs, *training.graph.inputs[shared:], flag)
    return Graph(prediction.name, inputs, (where(flag > 0, trained, prediction.graph.outputs[0]),))


def _reshaped(value: Any, shape: Shape) -> Any:
    # Outside NumPy's shape semantics, () means unknown.
    if not isinstance(value, TENSOR) or value.shape == shape or not (shape or mx.is_np_shape()):
        return value
    return mx.nd.reshape_like(value, mx.nd.empty(shape))


def _lined_up(vector: Any, axis: Axis, ones: Any) -> Any:
    """A Symbol's rank is not known, so the vector takes the shape of the data with its other axes reduced."""
    if axis == CHANNELS:
        return mx.sym.LeakyReLU(mx.sym.negative(ones), mx.sym.negative(vector), act_type="prelu")
    channels = mx.sym.stop_gradient(mx.sym.sum(ones, axis=axis, exclude=True, keepdims=True))
    return mx.sym.reshape_like(vector, channels)


def _sum_to(array: Any, shape: Shape) -> Any:
    own = (1,) * (array.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(own) if length != array.shape[axis]]
    return _reshaped(array.sum(axes, keepdims=True) if axes else array, shape)
