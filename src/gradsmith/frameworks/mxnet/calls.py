"""Ops on MXNet's NDArrays and Symbols: chooses the path for each call."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mxnet import portable, tensors
from gradsmith.frameworks.mxnet.extension import library, schedule, steps
from gradsmith.frameworks.mxnet.form import Axis
from gradsmith.frameworks.mxnet.tensors import Call
from gradsmith.language.definition import Definition
from gradsmith.runtime import explain as explaining
from gradsmith.runtime import layers, operands


class _Path(NamedTuple):
    is_extension: bool
    why_no_kernel: str | None


def call(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return _run(tensors.checked(definition, args, kwargs))


def run_in_mode(
    definition: Definition,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    axes: tuple[tuple[str, Axis], ...],
    *,
    is_symbolic: bool,
) -> Any:
    """A call as a layer makes it: `axes` line tensors up with the data, and `training` follows the mode."""
    has_mode = layers.MODE in definition.signature.options
    if has_mode:
        kwargs = {**kwargs, layers.MODE: not is_symbolic and mx.autograd.is_training()}
    return _run(tensors.checked(definition, args, kwargs, axes, follows_mode=has_mode and is_symbolic))


def _run(this: Call) -> Any:
    if any(0 < abs(number) <= operands.LARGEST_LOST for number in this.numbers):
        operands.warn_if_lost(this.program, this.values, this.form.dtypes(this.dtype_names()).result)
    if not _path(this).is_extension:
        return this.styled(portable.call(this))
    apply = library.on_symbols if this.is_symbolic else library.on_arrays
    return this.styled(apply(this.form, this.tensors, this.numbers))


def vjp(definition: Definition, dy: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """On built-in operators, so that the gradients can be differentiated in their turn."""
    this = tensors.checked(definition, args, kwargs)
    if not this.tensors:
        return (None,) * this.program.arity
    if this.is_symbolic and len(schedule.wanted(this.form)) > 1:
        raise _needs_shapes(this, "vjp")
    shape = () if this.is_symbolic else _shape(this)
    if not isinstance(dy, numbers.Real) and not _fits(this, dy, shape):
        raise operands.wrong_dy(this.program, dy, shape)
    return portable.vjp(this, tensors.classic(dy))


def explain(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    this = tensors.checked(definition, args, kwargs)
    if this.is_symbolic:
        raise _needs_shapes(this, "explain")
    form, program, names = this.form, this.program, this.dtype_names()
    dtypes, shape = form.dtypes(names), _shape(this)
    aligned = form.shapes([array.shape for array in this.tensors])
    shapes = operands.with_noise(program, aligned)
    stored = [*form.by_operand(names, None), *["float32"] * len(program.noise)]
    sizes = [
        math.prod(own) * np.dtype(name).itemsize if name else 0
        for own, name in zip(shapes, stored, strict=True)
    ]
    planned = schedule.planned(form, program, aligned)
    return explaining.explain(program, planned, shapes, sizes, dtypes, shape, _described(_path(this)))


def _path(this: Call) -> _Path:
    reason = steps.why_no_kernel(this.program.graph, this.form.kernels)
    if reason is not None and portable.obstacle(this) is None:
        return _Path(False, reason)
    missing = (
        library.unavailable() if tensors.is_cpu(this.context) else f"there are no kernels for {this.context}"
    )
    if missing is None:
        return _Path(True, reason)
    culprit = portable.obstacle(this)
    if culprit is not None:
        raise GradsmithError(
            f"The rule of `{culprit}` is not linear in `dy`, so MXNet's built-in operators cannot express "
            f"it, and {missing}.\nRun it on the CPU with a C++ compiler installed, or give it a linear rule "
            f"with `with_grad`. For prediction alone, call it on NDArrays outside `autograd.record()`."
        )
    return _Path(False, missing)


def _described(path: _Path) -> str:
    if path.why_no_kernel is None:
        return "fused CPU kernels in gradsmith's extension, because the inputs are dense arrays on the CPU"
    if path.is_extension:
        return (
            f"NumPy in gradsmith's extension, because {path.why_no_kernel} and a rule is not linear in `dy`"
        )
    return (
        f"portable, because {path.why_no_kernel}. It saves each input's slope in place of the above. Under "
        f"`autograd.record()`, a rule that is not linear in `dy` needs gradsmith's extension"
    )


def _shape(this: Call) -> operands.Shape:
    return operands.result_shape(this.program, this.form.shapes([array.shape for array in this.tensors]))


def _fits(this: Call, dy: Any, shape: operands.Shape) -> bool:
    if not isinstance(dy, mx.sym.Symbol if this.is_symbolic else mx.nd.NDArray):
        return False
    return this.is_symbolic or (
        len(dy.shape) <= len(shape)
        and all(own in (1, whole) for own, whole in zip(dy.shape[::-1], shape[::-1], strict=False))
    )


def _needs_shapes(this: Call, method: str) -> GradsmithError:
    return GradsmithError(
        f"`{this.program.name}.{method}` needs its inputs' shapes, and Symbols have none.\n"
        f"Call it on NDArrays."
    )
