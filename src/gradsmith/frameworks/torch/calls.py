"""Ops on torch tensors: chooses the path for each call."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from gradsmith.compiler.differentiate import differentiate
from gradsmith.compiler.plan import plan
from gradsmith.frameworks.torch import exporting, general, portable, private, tensors
from gradsmith.frameworks.torch.fused import eager, gpu
from gradsmith.frameworks.torch.fused.guards import layout_key
from gradsmith.frameworks.torch.fused.route import Route
from gradsmith.language.definition import Definition
from gradsmith.language.value import as_float
from gradsmith.runtime import explain as explaining
from gradsmith.runtime import operands


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if is_dynamo_compiling():
        from gradsmith.frameworks.torch import compiled

        return compiled.call(definition, args, kwargs)
    program, values = definition.bind(args, kwargs)
    is_plain = private.is_plain_mode()
    if is_plain and not program.noise and (result := eager.call(program, values)) is not None:
        return result

    if (tracer := _fx_tracer(values)) is not None:
        return tracer.create_proxy("call_function", definition.op, args, dict(kwargs))
    this = tensors.checked(program, values).with_noise()
    operands.warn_if_lost(program, this.values, this.dtypes.result)
    if not is_plain and exporting.is_active():
        return exporting.call(this)
    result = eager.call(program, this.values) if is_plain else None
    return general.call(this) if result is None else result


def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    # To `compiled.call`, no `dy` means a plain call.
    if is_dynamo_compiling() and dy is not None:
        from gradsmith.frameworks.torch import compiled

        return tuple(compiled.call(definition, args, kwargs, dy))
    program, values = definition.bind(args, kwargs)
    if (tracer := _fx_tracer((dy, *values))) is not None:
        op: Any = definition.op
        gradients = tracer.create_proxy("call_function", op.vjp, (dy, *args), dict(kwargs))
        return tuple(gradients[position] for position in range(program.arity))
    this, graph = tensors.checked(program, values).with_noise(), program.graph
    shapes = [tensors.shape_of(value) for value in this.values]
    wanted = [position for position in range(program.arity) if isinstance(this.values[position], Tensor)]
    shape = tensors.broadcast(shapes)
    dy = _checked_dy(this, dy, shape)
    has_history = torch.is_grad_enabled() and (dy.requires_grad or this.wanted())
    if private.is_plain_mode() and not has_history and (found := eager.vjp(this, wanted, dy)) is not None:
        return tuple(found[: program.arity])
    backward = differentiate(graph, general.usage(wanted, shapes))
    known = {backward.dys[0]: dy, **dict(zip(graph.inputs, this.values, strict=True))}
    inputs = general.Inputs(shapes, [this.gradient_dtype(value) for value in this.values])
    task = general.Task(graph, this.compute, this.result, this.device)
    return tuple(general.gradients(task, backward, known, inputs)[: program.arity])


def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    if is_dynamo_compiling():
        from gradsmith.frameworks.torch.compiled import uncompiled

        return str(uncompiled(explain, definition, args, kwargs))
    this = tensors.checked(*definition.bind(args, kwargs))
    # Stand-ins for the noise, so that explaining leaves the generator alone.
    this = this.with_noise(torch.empty_like)
    program, values = this.program, this.values
    # Where nothing requires grad, show what training would do.
    wanted = this.wanted() or [i for i in range(program.arity) if isinstance(values[i], Tensor)]
    shapes = [tensors.shape_of(value) for value in values]
    reason = _why_not_eager(this)
    if reason is None:
        route = Route(this, wanted)
        planned, path = route.plan, _eager_path(route)
    else:
        planned, path = plan(program.graph, general.usage(wanted, shapes)), f"portable, because {reason}"
    sizes = [math.prod(value.shape) * value.itemsize if isinstance(value, Tensor) else 0 for value in values]
    return explaining.explain(program, planned, shapes, sizes, this.dtypes, tensors.broadcast(shapes), path)


def _fx_tracer(values: tuple[Any, ...]) -> Any:
    return next((value.tracer for value in values if isinstance(value, Proxy)), None)


def _checked_dy(this: tensors.Call, dy: Any, shape: tuple[int, ...]) -> Tensor:
    tensor = as_float(dy) if isinstance(dy, int) else dy
    # `torch.compile` makes a number symbolic once it has changed.
    if isinstance(tensor, (float, torch.SymFloat, torch.SymInt)):
        tensor = portable.number(tensor, this.compute, this.device)
    if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_complex():
        try:
            return tensor.expand(shape)
        except RuntimeError:
            pass
    raise operands.wrong_dy(this.program, dy, shape)


def _why_not_eager(this: tensors.Call) -> str | None:
    if private.MISSING:
        return f"this torch has no `{private.MISSING[0]}`, which the guards of the kernels need"
    if not private.is_plain_mode():
        return "a transform, a tracer or a dispatch mode is active"
    if this.device.type not in eager.DEVICES:
        return f"there are no kernels for {this.device.type}"
    if layout_key(this.values) is None:
        return "an input is empty, or is a subclass, wrapper or lazy view of a tensor"
    return None


def _eager_path(route: Route) -> str:
    reason = route.first_pass.why_no_kernel()
    if reason is not None:
        return f"portable, because {reason}"
    path = gpu.PATH if gpu.serves(route.task.device) else _cpu_path()
    reasons = (route.stage_pass(stage, route.frame).why_no_kernel() for stage in route.plan.backward.stages)
    reason = next(filter(None, reasons), None)
    return path if reason is None else f"{path}. Backward is portable, because {reason}"


def _cpu_path() -> str:
    from gradsmith.frameworks.torch.fused import threads

    pool = "on torch's thread pool" if threads.pool() else "run serially as torch's thread pool was not found"
    return f"fused CPU kernels, because the inputs are plain CPU tensors in eager mode; {pool}"
