"""Write a differentiable operator once, and run it as a native op and layer in your framework."""

import importlib as _importlib
import typing as _typing

from gradsmith import ops
from gradsmith.errors import GradsmithError
from gradsmith.language.config import config
from gradsmith.language.formats import exp2, exponent, log2, nearest, round_float
from gradsmith.language.maths import (
    atan,
    ceil,
    clip,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    isfinite,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    normal,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    stop_gradient,
    surrogate,
    tanh,
    trunc,
    uniform,
    where,
)
from gradsmith.language.state import Buffer, Param
from gradsmith.runtime.op import op

__all__ = [
    "Buffer",
    "GradsmithError",
    "Param",
    "atan",
    "ceil",
    "check",
    "clip",
    "config",
    "cos",
    "diff",
    "emit",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "exponent",
    "floor",
    "isfinite",
    "isnan",
    "lift",
    "log",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "nearest",
    "normal",
    "op",
    "ops",
    "record",
    "round",
    "round_float",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "sqrt",
    "stop_gradient",
    "surrogate",
    "tanh",
    "trunc",
    "uniform",
    "watch",
    "where",
]

# These load on first use, which keeps `import gradsmith` quick.
_TOOLS = ("check", "diff", "emit", "lift", "record", "watch")
# These import a framework, so `from gradsmith import *` leaves them out too.
_FRAMEWORKS = ("keras", "mindspore", "mxnet", "torch")

if _typing.TYPE_CHECKING:
    from gradsmith import keras as keras
    from gradsmith import mindspore as mindspore
    from gradsmith import mxnet as mxnet
    from gradsmith import torch as torch
    from gradsmith.tools.check import check
    from gradsmith.tools.diff import diff
    from gradsmith.tools.emit import emit
    from gradsmith.tools.lift import lift
    from gradsmith.tools.record import record
    from gradsmith.tools.watch import watch
else:

    def __getattr__(name):
        if name in _TOOLS:
            return getattr(_importlib.import_module(f"gradsmith.tools.{name}"), name)
        if name in _FRAMEWORKS:
            return _importlib.import_module(f"gradsmith.{name}")
        raise AttributeError(f"module 'gradsmith' has no attribute '{name}'")
