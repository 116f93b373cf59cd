"""`gs.mxnet.LeakyReLU`."""

from typing import Any

import mxnet as mx

from gradsmith import ops
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mxnet import backend, tensors
from gradsmith.frameworks.mxnet.extension import library
from gradsmith.frameworks.mxnet.form import CHANNELS
from gradsmith.language.signature import REQUIRED
from gradsmith.runtime.op import Op

_GAMMA = 0.25


def LeakyReLU(
    data: Any,
    gamma: Any = None,
    act_type: str | Op[...] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Any:
    """MXNet's operator of this name, for NDArrays and Symbols. `act_type` may also be "rbf" or any op.

    `slope` is for "leaky" and "elu", and the bounds for "rrelu". `gamma` is the second input of "prelu" or of
    an op: a vector lies on axis 1, or on axis 0 if the data has no other.
    """
    op, options = _chosen(act_type, slope, lower_bound, upper_bound)
    if not isinstance(data, tensors.TENSOR):
        raise GradsmithError(
            f"`LeakyReLU` got a `{type(data).__name__}` as `data`.\nPass an NDArray or a Symbol."
        )
    is_symbolic = isinstance(data, mx.sym.Symbol)
    definition = op._definition
    signature = definition.signature
    second = signature.inputs[1] if len(signature.inputs) > 1 else None
    if second is not None and gamma is None and signature.defaults[second] is REQUIRED:
        if not is_symbolic:
            raise GradsmithError(
                f"`LeakyReLU` needs `gamma` for `{definition.name}`.\nPass one value for each channel."
            )
        gamma = mx.sym.var(f"{library.node_name('leakyrelu')}_gamma", init=mx.init.Constant(_GAMMA))
    # The built-in's names ignore a `gamma` that they have no use for.
    inputs = (data,) if gamma is None or (second is None and isinstance(act_type, str)) else (data, gamma)
    axes = ((second, CHANNELS),) if second is not None and isinstance(gamma, tensors.TENSOR) else ()
    return backend.run_in_mode(definition, inputs, options, axes, is_symbolic=is_symbolic)


def _chosen(act_type: Any, slope: float, lower: float, upper: float) -> tuple[Op[...], dict[str, Any]]:
    if isinstance(act_type, Op):
        return act_type, {}
    known: dict[str, tuple[str, dict[str, Any]]] = {
        "leaky": ("leaky_relu", {"slope": slope}),
        "prelu": ("prelu", {}),
        "rrelu": ("rrelu", {"lower": lower, "upper": upper}),
        "elu": ("elu", {"alpha": slope}),
        "selu": ("selu", {}),
        "gelu": ("gelu", {}),
        "rbf": ("rbf", {}),
    }
    if not isinstance(act_type, str) or act_type not in known:
        raise GradsmithError(
            f"`LeakyReLU` got the unknown `act_type` {act_type!r}.\n"
            f"Use one of {', '.join(known)}, or pass a gradsmith op itself, such as `gs.ops.sign_ste`."
        )
    name, options = known[act_type]
    return getattr(ops, name), options
