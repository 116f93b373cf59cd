"""The check that no gradient is lost through a tensor that is given as an option.

MXNet has no flag for "needs a gradient", so this reads the graph that has led to the tensor.
"""

import json
from collections.abc import Iterator
from typing import Any

import mxnet as mx

from gradsmith.frameworks.mxnet import hybrid

# No gradient passes through these.
_BARRIERS = ("BlockGrad", "stop_gradient", "zeros_like", "ones_like")


def loses_gradient(tensor: Any) -> bool:
    """Whether something that may be learned leads to this NDArray or Symbol."""
    if isinstance(tensor, mx.nd.NDArray):
        return tensor.grad is not None or (mx.autograd.is_recording() and _is_recorded_from_a_leaf(tensor))
    if (trace := hybrid.current()) is None:
        return any(_variables(tensor))
    parameters = trace.block.collect_params()
    return any(
        parameters[name].grad_req != "null" if name in parameters else loses_gradient(trace.inputs[name])
        for name in _variables(tensor)
        if name in parameters or name in trace.inputs
    )


def _is_recorded_from_a_leaf(array: Any) -> bool:
    try:
        symbol = mx.autograd.get_symbol(array)
    except mx.MXNetError:  # it is in no graph
        return False
    # MXNet names an array with `attach_grad` "var0", and a constant "null0".
    return any(name.startswith("var") for name in _variables(symbol))


def _variables(symbol: Any) -> Iterator[str]:
    """The names of the variables that would get a gradient from the symbol."""
    graph = json.loads(symbol.tojson())
    reached = {head[0] for head in graph["heads"]}
    for index, node in reversed(list(enumerate(graph["nodes"]))):
        if index in reached and node["op"] == "null":
            yield node["name"]
        elif index in reached and node["op"] not in _BARRIERS:
            reached.update(source[0] for source in node["inputs"])
