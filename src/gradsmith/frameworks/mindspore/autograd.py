"""The autograd Function of PyNative mode. It runs an op or any derivative, with kernels or without."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from traceback import walk_stack
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops
from mindspore._c_expression import MixedPrecisionType
from mindspore.graph.api import _pynative_executor

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.graph import Graph, Node, Scan
from gradsmith.compiler.memo import keep, per_graph
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import fusing, operators, portable
from gradsmith.frameworks.mindspore.refusals import Refusal
from gradsmith.frameworks.mindspore.tensors import DTYPES, name_of, stored
from gradsmith.runtime import operands, running, schedule
from gradsmith.runtime.call import Call, Task
from gradsmith.runtime.portable import Portable
from gradsmith.runtime.route import BITS, Pass, Route, Spec
from gradsmith.runtime.scans.stepping import Stepper
from gradsmith.runtime.schedule import Kernels, Runner


class BoundPass:
    """A task on operands of known shapes, as a function. The task's `place` is whether it gets kernels."""

    def __init__(self, task: Task, work: Pass):
        self.task, self.work = task, work
        self._routes: dict[object, BoundRoute] = {}

    @cached_property
    def run(self) -> Runner:
        if self.task.place:
            return running.bind(schedule.of_pass(self.work, Kernels()), fusing.STEPS)
        return partial(_evaluate, self.work)

    def route(
        self, wanted: frozenset[int], *, has_forward: bool = True, unused: frozenset[int] = frozenset()
    ) -> "BoundRoute":
        """The route for gradients at `wanted`. It saves bits only if a forward kernel runs to pack them."""
        key = wanted, self.task.place and has_forward, unused
        if key not in self._routes:
            dtypes = [spec.dtype for spec in self.work.inputs]
            route = Route(self.work, wanted, dtypes, with_bits=key[1])
            self._routes[key] = BoundRoute(self.task, route.without(unused) if unused else route)
        return self._routes[key]


class BoundRoute:
    """A route of the runtime, bound to functions on MindSpore's tensors."""

    def __init__(self, task: Task, route: Route):
        self.route, self.forward, self._task = route, BoundPass(task, route.forward), task
        self._shapes = {node: stored(spec).shape for node, spec in route.given.items()} if task.place else {}
        # Compiled now: once forward has packed its bits, it is too late to take the portable path.
        self._fused_backward = (
            running.bind(schedule.of_backward(route, route.given, Kernels()), fusing.STEPS)
            if task.place
            else None
        )

    def backward(self, known: Mapping[Node, Any]) -> list[Tensor | None]:
        route = self.route
        for node, shape in self._shapes.items():
            # A hook, or the `sens` of `GradOperation`, may have handed in anything.
            if type(known[node]) is not float and known[node].shape != shape:
                raise GradsmithError(
                    f"`{node.attr}` of `{route.work.graph.name}_backward` has the shape {known[node].shape}, "
                    f"where {shape} is due.\nKeep its shape in every hook, and in `sens`."
                )
        with _own_precision():
            if self._fused_backward and not _pynative_executor.requires_grad():
                return list(self._fused_backward([known[node] for node in self._shapes]))
            shapes = [spec.shape for spec in route.work.inputs]
            return PORTABLE.gradients(self._task, route.plan.backward, known, shapes, route.dtypes)


@contextmanager
def _own_precision() -> Iterator[None]:
    """Suspends a Cell's `to_float`, which would cast the inputs of every operator that we call."""
    _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, True)
    try:
        yield
    finally:
        _pynative_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)


def apply(bound: BoundPass, values: Sequence[Any], arity: int) -> Sequence[Tensor]:
    """The outputs. Only the first `arity` values can have a gradient."""
    with _own_precision():
        if not _pynative_executor.requires_grad():
            return bound.run(values)
        results = Gradsmith.apply(bound, arity, *values)
    return results if isinstance(results, tuple) else (results,)


def vjp(call: Call, values: Sequence[Any], dys: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients for `op.vjp`. Each `dy` is in the compute dtype, and is not rounded to the result's."""
    route = _bound(call.task.derived(call.program.graph, call.dtypes.compute), values).route(
        frozenset(call.tensor_inputs), has_forward=False, unused=operands.unused(dys)
    )
    leaves = (*route.route.plan.backward.dys, *call.program.graph.inputs)
    return route.backward(dict(zip(leaves, (*dys, *values), strict=True)))


def _bound(task: Task, values: Sequence[Any]) -> BoundPass:
    known = _bound_passes(task.graph)
    key = task, *(None if type(value) is float else (value.shape, value.dtype) for value in values)
    if key in known:
        return known[key]
    # Only the first stage of a backward reads bits, and its first input has their shape.
    specs = [
        Spec(values[0].shape, BITS)
        if node.is_condition
        else Spec()
        if type(v) is float
        else Spec(v.shape, name_of(v.dtype))
        for node, v in zip(task.graph.inputs, values, strict=True)
    ]
    return keep(known, key, BoundPass(task, Pass.over(task.graph, task.compute, specs, task.result)))


@per_graph
def _bound_passes(graph: Graph) -> dict[object, BoundPass]:
    return {}


def refusing(option: Tensor, error: GradsmithError) -> Tensor:
    """The option, made to raise if backward is asked for its gradient, or for that of what it came from."""
    if isinstance(option, ms.Parameter) or not _pynative_executor.requires_grad():
        return option
    return Refusal.apply(option, str(error))


def is_recomputed() -> bool:
    """Whether a gradient is being recorded inside `ms.recompute`, or a Cell marked for it."""
    return bool(_pynative_executor.requires_grad()) and any(
        frame.f_globals.get("__name__") == "mindspore.common.recompute" for frame, _ in walk_stack(None)
    )


class Gradsmith(ms._Function):  # type: ignore[misc]
    """The autograd Function of every op. A Cell with `bprop` would keep every input and result."""

    @staticmethod
    def forward(ctx: Any, bound: BoundPass, arity: int, *values: Any) -> Any:
        needs = ctx.needs_input_grad[2 : 2 + arity]
        route = bound.route(frozenset([position for position, needed in enumerate(needs) if needed]))
        results = route.forward.run(values)
        count, plan = len(bound.work.outputs), route.route.plan
        saved = {plan.forward.inputs[position]: values[position] for position in plan.saved}
        saved.update(zip(plan.bits, results[count:], strict=True))
        tensors = {node: value for node, value in saved.items() if type(value) is not float}
        ctx.state = route, list(tensors), {node: saved[node] for node in saved if node not in tensors}
        # An option gets zeros, so that its `Refusal` runs and raises.
        ctx.options = {i: values[i] for i in range(arity, len(values)) if ctx.needs_input_grad[2 + i]}
        ctx.save_for_backward(*tensors.values())
        return results[0] if count == 1 else tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        route, leaves, numbers = ctx.state
        tensors = zip((*route.route.plan.backward.dys, *leaves), (*dys, *ctx.saved_tensors), strict=True)
        results = route.backward({**numbers, **dict(tensors)})
        for position, option in ctx.options.items():
            results[position] = ops.zeros_like(option)
        return (None, None, *results)


def _evaluate(work: Pass, values: Sequence[Any]) -> Sequence[Tensor]:
    """The pass's outputs on the portable path."""
    compute = DTYPES[work.compute]

    def as_tensor(value: Any) -> Tensor:
        return operators.number(repr(value), compute) if type(value) is float else value

    tensors = [*map(as_tensor, values)]
    if not isinstance(scan := work.graph, Scan):
        return portable.function(work.graph, work.usage())(compute, DTYPES[work.outputs[0].dtype], *tensors)
    shape = work.frame.shape
    step = portable.function(scan.step, Usage(frozenset(), full=frozenset(scan.positions)))

    def evaluate(graph: Graph, given: Sequence[Any]) -> Sequence[Tensor]:
        if graph is scan.step:
            return step(compute, compute, *given)
        zeros = ops.zeros(operands.one_step(shape, scan.axis), compute)
        return [operators.spread(ops.cast(as_tensor(state), compute), zeros) for state in given]

    def joined(steps: list[Tensor]) -> Tensor:
        return ops.concat(steps, scan.axis) if steps else ops.zeros(shape, compute)

    def split(sequence: Tensor) -> list[Tensor]:
        # A slice is a view, which each operator would take milliseconds to copy.
        wide, times = ops.cast(sequence, compute), range(shape[scan.axis])
        return [ops.gather(wide, Tensor([time]), sequence.ndim + scan.axis) for time in times]

    results = Stepper(scan, evaluate).run(tensors, shape[scan.axis], joined, split if all(shape) else None)
    return [
        operators.rounded(result.contiguous(), DTYPES[spec.dtype])
        for result, spec in zip(results, work.outputs, strict=True)
    ]


PORTABLE = Portable(
    lambda task, values: apply(_bound(task, values), values, len(values)),
    lambda tensor, shapes: operators.sum_to(tensor, operands.broadcast(shapes)),
    lambda tensor, dtype: operators.rounded(tensor, DTYPES[dtype]),
)
