"""Maths on float32 and float64 vectors, with no call to any library.

A function may add blocks, and leaves the builder at the end of the last. No lane's result depends on another
lane. docs/accuracy.md lists the worst errors.
"""

from collections.abc import Callable

from gradsmith.kernels.cpu.maths import exponential, logarithm, power, remainder, rounding, trigonometry
from gradsmith.kernels.cpu.vector import Vec

FUNCTIONS: dict[str, Callable[..., Vec]] = {
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.trunc,
    "round": rounding.round_to_even,
    "exponent": logarithm.exponent,
    "power_of_two": exponential.exp2_of_whole,
    "sqrt": power.sqrt,
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "erfc": exponential.erfc,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "atan": trigonometry.atan,
    "pow": power.power,
    "fmod": remainder.fmod,
}
