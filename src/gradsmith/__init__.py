"""Write a differentiable operator once, and run it as a native op and layer in your framework."""

import difflib as _difflib
import importlib as _importlib
import sys as _sys
import typing as _typing
from importlib.util import find_spec as _find_spec

from gradsmith import ops
from gradsmith.errors import GradsmithError
from gradsmith.language.config import config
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
from gradsmith.language.maths.formats import exp2, exponent, log2, nearest, round_float
from gradsmith.language.maths.reductions import amax, amin, mean, sum
from gradsmith.language.signature import State
from gradsmith.language.spellings import spelling_of as _spelling_of
from gradsmith.language.state import Buffer, Param
from gradsmith.runtime.op import op, scan

__all__ = [
    "Buffer",
    "GradsmithError",
    "Param",
    "State",
    "amax",
    "amin",
    "atan",
    "audit",
    "ceil",
    "check",
    "clip",
    "config",
    "convert",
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
    "fuse",
    "isfinite",
    "isnan",
    "lift",
    "log",
    "log1p",
    "log2",
    "maximum",
    "mean",
    "minimum",
    "nearest",
    "normal",
    "op",
    "ops",
    "record",
    "round",
    "round_float",
    "rsqrt",
    "scan",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "sqrt",
    "stop_gradient",
    "sum",
    "surrogate",
    "tanh",
    "trunc",
    "uniform",
    "watch",
    "where",
]

# These load on first use, which keeps `import gradsmith` quick.
_TOOLS = ("audit", "check", "convert", "diff", "emit", "fuse", "lift", "record", "watch")
# These import a framework, so `from gradsmith import *` leaves them out too.
_FRAMEWORKS = ("keras", "mindspore", "mxnet", "torch")

if _typing.TYPE_CHECKING:
    from gradsmith import keras as keras
    from gradsmith import mindspore as mindspore
    from gradsmith import mxnet as mxnet
    from gradsmith import torch as torch
    from gradsmith.tools.audit import audit
    from gradsmith.tools.check import check
    from gradsmith.tools.convert import convert
    from gradsmith.tools.diff import diff
    from gradsmith.tools.emit import emit
    from gradsmith.tools.fuse import fuse
    from gradsmith.tools.lift import lift
    from gradsmith.tools.record import record
    from gradsmith.tools.watch import watch
else:

    def __getattr__(name):
        if name in _TOOLS:
            return getattr(_importlib.import_module(f"gradsmith.tools.{name}"), name)
        if name in _FRAMEWORKS:
            return _importlib.import_module(f"gradsmith.{name}")
        raise AttributeError(f"module 'gradsmith' has no attribute '{name}'{_advice(name)}")

    def __dir__():
        # `help` reads every name, which for a framework that is not installed would raise.
        installed = [name for name in _FRAMEWORKS if _sys.modules.get(name) or _find_spec(name)]
        return sorted({*__all__, *installed, *(name for name in globals() if name.startswith("__"))})


def _advice(name: str) -> str:
    if name.startswith("_"):
        return ""
    if spelling := _spelling_of(name):
        return f".\nIn an op, write `{spelling}`."
    if name in ops.__all__:
        return f".\nThat op is in the catalogue: write `gs.ops.{name}`."
    if name == "Layer":
        return f".\nName its framework: {', '.join(f'`gs.{one}.Layer`' for one in _FRAMEWORKS)}."
    if name == "attach":
        return ".\nWrite `gs.torch.attach`."
    if name in ("jax", "numpy", "tensorflow"):
        return ".\nCall an op with that framework's tensors as they are. For a layer, use `gs.keras.Layer`."
    close = _difflib.get_close_matches(name, __all__, n=1, cutoff=0.8)
    return (
        f".\nDid you mean `gs.{close[0]}`?" if close else ".\n`dir(gs)` and `dir(gs.ops)` list what there is."
    )
