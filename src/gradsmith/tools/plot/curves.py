"""An op's value and gradients along its first input, for pictures of it."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsmith import ops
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
    ops.lsq: {"scale": 0.5, "qmin": -4, "qmax": 3},
    ops.pact: {"alpha": 3.0},
    ops.prelu: {"weight": 0.25},
    ops.qrelu: {"beta": 2.0},
    ops.scale_grad: {"factor": 0.5},
}


class Curves(NamedTuple):
    call: str  # the op with the values shown, as source
    formulas: str
    axis: str
    x: NDArray[np.float64]
    value: NDArray[np.float64]
    gradients: dict[str, NDArray[np.float64]]


def sample(definition: Definition, given: Mapping[str, Any]) -> Curves:
    signature = definition.signature
    axis, *others = signature.inputs
    settings = _settings(definition, given)
    x = np.linspace(-_REACH, _REACH, _POINTS + 1)
    # In full, so that their gradients are not summed.
    arguments = {**settings, axis: x, **{name: np.full_like(x, settings[name]) for name in others}}
    state = np.random.get_state()

    def with_one_draw(function: Any, *args: Any) -> Any:
        np.random.seed(0)
        try:
            return function(definition, *args, (), arguments)
        finally:
            np.random.set_state(state)

    gradients = {}
    for name, up, down in zip(
        signature.inputs, *(with_one_draw(ENTRY.vjp, dy) for dy in (1, -1)), strict=True
    ):
        if up is not None:
            gradients[f"d{name} for dy = 1"] = up
            if not np.array_equal(down, -up, equal_nan=True):
                gradients[f"d{name} for dy = -1"] = down
    typical = {name: np.array(settings[name], np.float32) for name in others}
    explained = ENTRY.explain(definition, (np.zeros(_POINTS, np.float32),), {**settings, **typical})
    formulas = explained.rpartition("\npath:")[0]
    call = (
        f"{definition.name}({', '.join([axis, *(f'{name}={value!r}' for name, value in settings.items())])})"
    )
    return Curves(call, formulas, axis, x, with_one_draw(ENTRY.apply), gradients)


def _settings(definition: Definition, given: Mapping[str, Any]) -> dict[str, Any]:
    signature = definition.signature
    signature.check_known(given)
    axis = signature.inputs[0]
    settings = {name: 1 if value is REQUIRED else value for name, value in signature.defaults.items()}
    settings.update({**_TYPICAL.get(definition.op, {}), **given})
    for name in signature.inputs:
        if name in given if name == axis else not isinstance(settings[name], numbers.Real):
            raise GradsmithError(
                f"A plot of `{definition.name}` runs along `{axis}`, and cannot take this `{name}`.\n"
                f"Pass only numbers, for the options and the other inputs."
            )
    del settings[axis]
    return settings
