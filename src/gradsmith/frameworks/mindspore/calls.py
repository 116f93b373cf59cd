"""Ops on MindSpore tensors in PyNative mode. A compiled graph enters through `graphs` instead."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mindspore import Tensor, ops
from mindspore.graph.jit_context import jit_context

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import eager, fusing, operators
from gradsmith.frameworks.mindspore.tasks import NUMBER, Task
from gradsmith.frameworks.mindspore.tensors import DTYPES, Call, is_learned
from gradsmith.kernels import cpu
from gradsmith.kernels.layout import ITEM_SIZE
from gradsmith.language.config import kernels_enabled
from gradsmith.language.definition import Definition
from gradsmith.runtime import explain as explaining
from gradsmith.runtime import operands
from gradsmith.runtime.caches import keep


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    program, given = definition.bind(args, kwargs)
    _, task, values = _prepared(program, given)
    try:
        return eager.run(task, values, program.arity)[0]
    except cpu.CannotLoad as error:
        cpu.give_up(error)
        return call(definition, args, kwargs)


def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    program, given = definition.bind(args, kwargs)
    this, task, values = _prepared(program, given, for_vjp=True)
    this.check_dy(dy)
    compute = DTYPES[task.compute]
    dy = ops.cast(dy, compute) if isinstance(dy, Tensor) else operators.number(repr(float(dy)), compute)
    route = task.route(this.wanted, has_forward=False)
    known = dict(zip(program.graph.inputs, values, strict=True))
    known[route.plan.backward.dys[0]] = dy if dy.shape == task.shape else ops.broadcast_to(dy, task.shape)
    return tuple(eager.gradients(route, known)[: program.arity])


def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    this = Call(*definition.bind(args, kwargs))
    reason = fusing.why_not(this, kernels_enabled())
    path = (
        "fused CPU kernels, because the inputs are CPU tensors"
        if reason is None
        else f"portable, because {reason}"
    )
    planned = this.task(fused=reason is None).route(this.wanted).plan
    shapes = [spec.shape for spec in this.specs]
    sizes = [math.prod(spec.shape) * ITEM_SIZE.get(spec.dtype, 0) for spec in this.specs]
    return explaining.explain(this.program, planned, shapes, sizes, this.dtypes, this.shape, path)


def _prepared(program: Program, given: Sequence[Any], for_vjp: bool = False) -> tuple[Call, Task, list[Any]]:
    """The checked call, its task, and the task's inputs."""
    if jit_context():
        raise GradsmithError(
            f'`{program.name}` is called under `ms.jit(capture_mode="trace")`, which would drop its rule.\n'
            f"Use the default capture mode."
        )
    if program.noise and eager.is_recomputed():
        # MindSpore 2.10 restores only the generator behind `mint`, which cannot draw on the CPU.
        raise GradsmithError(
            f"`{program.name}` draws noise inside `recompute`, which would draw it anew for backward and so "
            f"give a wrong gradient.\nCall it outside the recomputed block, or use `ms.jit`."
        )
    kept = program.graph.cache.get("mindspore") or program.graph.cache.setdefault("mindspore", {})
    key = (kernels_enabled() and not cpu.unavailable(), for_vjp, *map(_key, given))
    found = kept.get(key)
    if found is None:
        this = Call(program, given)
        fused = fusing.why_not(this, kernels_enabled()) is None
        task = this.task(fused=fused, result=this.dtypes.compute if for_vjp else None)
        found = keep(kept, key, (this, task))
    this, task = found
    values = [
        operands.number(program, position, value, "mindspore")
        if spec.dtype == NUMBER and type(value) is not float
        else value
        for position, (value, spec) in enumerate(zip(given, this.specs, strict=False))
    ]
    operands.warn_if_lost(program, values, this.dtypes.result)
    for position in this.tensor_options:
        values[position] = eager.refusing(values[position], operands.option_needs_gradient(program, position))
    for position in this.integers:
        values[position] = ops.cast(values[position], DTYPES[task.compute])
    values += [ops.cast(ops.rand(spec.shape), DTYPES[task.compute]) for spec in this.specs[len(values) :]]
    return this, task, values


def _key(value: Any) -> Any:
    """All that the checks and the choice of path depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, is_learned(value)
    return type(value)
