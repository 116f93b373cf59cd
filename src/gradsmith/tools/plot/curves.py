"""An op's value and gradients along its first input, for pictures of it."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsmith import ops
from gradsmith.compiler.graph import Graph, walk
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.numpy.backend import ENTRY
from gradsmith.language.definition import Definition
from gradsmith.language.signature import REQUIRED

_REACH, _POINTS = 4, 1024
# Where a default is missing, or 1 would show little.
_TYPICAL: dict[object, dict[str, float]] = {
    ops.clip_grad: {"limit": 0.5},
    ops.clip_ste: {"low": -1.0},
    ops.fake_quantize: {"scale": 0.5, "qmin": -4, "qmax": 3},
    ops.gaussian_likelihood: {"mean": 0.0},
    ops.absmax_quantize: {"bits": 3},
    ops.jump_relu: {"bandwidth": 1.0},
    ops.linear_recurrence: {"h": 0.5},
    ops.lsq: {"scale": 0.5, "qmin": -4, "qmax": 3},
    ops.pact: {"alpha": 3.0},
    ops.prelu: {"weight": 0.25},
    ops.qrelu: {"beta": 2.0},
    ops.scale_grad: {"factor": 0.5},
}


class Curves(NamedTuple):
    """The numbers and the text of one op's picture."""

    call: str  # the op with the values shown, as source
    formulas: str
    axis: str
    x: NDArray[np.float64]
    value: NDArray[np.float64]
    gradients: dict[str, NDArray[np.float64]]  # by label. Any further results come first


def sample(definition: Definition, given: Mapping[str, Any]) -> Curves:
    """An op's curves, or for a scan those of one step. An op that reduces sees the whole range as one run."""
    step = definition.step
    axis, *others = step.signature.inputs
    settings = _settings(step, {**_TYPICAL.get(definition.op, {}), **given})
    program, _ = step.bind((0.0,), settings)
    x, shape = np.linspace(-_REACH, _REACH, _POINTS + 1), _shape_for(program.graph)
    # In full, so that their gradients are not summed.
    inputs = {axis: x, **{name: np.full_like(x, settings[name]) for name in others}}
    arguments = {**settings, **{name: array.reshape(shape) for name, array in inputs.items()}}
    state, count = np.random.get_state(), len(program.graph.outputs)

    def with_one_draw(function: Any, *args: Any) -> list[Any]:
        np.random.seed(0)
        try:
            found = function(step, *args, (), arguments)
        finally:
            np.random.set_state(state)
        return [None if one is None else one.ravel() for one in (found if type(found) is tuple else [found])]

    def gradients_for(index: int, dy: int) -> list[Any]:
        dys = tuple(dy if other == index else None for other in range(count))
        return with_one_draw(ENTRY.vjp, dys if program.is_tuple else dy)

    value, *further = with_one_draw(ENTRY.apply)
    curves = {f"result {index}": result for index, result in enumerate(further, 1)}
    for index in range(count):
        dy = f"dy[{index}]" if program.is_tuple else "dy"
        # For a further result, only the first input's gradient, or the picture would be too full to read.
        names = [axis] if index else inputs
        for name, up, down in zip(names, gradients_for(index, 1), gradients_for(index, -1), strict=False):
            if up is not None:
                curves[f"d{name} for {dy} = 1"] = up
                if not np.array_equal(down, -up, equal_nan=True):
                    curves[f"d{name} for {dy} = -1"] = down
    typical = {name: np.array(settings[name], np.float32) for name in others}
    explained = ENTRY.explain(
        definition, (np.zeros(_POINTS, np.float32).reshape(shape),), {**settings, **typical}
    )
    listed = ", ".join([axis, *(f"{name}={setting!r}" for name, setting in settings.items())])
    call = f"{definition.name}{'' if step is definition else '.step'}({listed})"
    return Curves(call, explained.rpartition("\npath:")[0], axis, x, value, curves)


def _shape_for(graph: Graph) -> tuple[int, ...]:
    """A shape with every axis that the op names. Its only long axis, -1, is one that the op reduces."""
    reduced = [node.attr.axes for node in walk(graph.outputs) if node.op in REDUCTIONS]
    named = [axis for axes in reduced if isinstance(axes, tuple) for axis in axes]
    shape = [1] * max([1 + bool(reduced), *(max(axis + 1, -axis) for axis in named)])
    shape[named[0] if named else -1] = -1
    return tuple(shape)


def _settings(definition: Definition, given: Mapping[str, Any]) -> dict[str, Any]:
    signature = definition.signature
    signature.check_known(given)
    axis = signature.inputs[0]
    settings = {name: 1 if value is REQUIRED else value for name, value in signature.defaults.items()}
    settings.update(given)
    for name in signature.inputs:
        if name in given if name == axis else not isinstance(settings[name], numbers.Real):
            raise GradsmithError(
                f"A plot of `{definition.name}` runs along `{axis}`, and cannot take this `{name}`.\n"
                f"Pass only numbers, for the options and the other inputs."
            )
    del settings[axis]
    return settings
