"""What is being hybridized. Gluon tells `hybrid_forward` neither the block nor its inputs' dtypes.

Both are local variables of `HybridBlock._get_graph`, further up the stack.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np


class Trace(NamedTuple):
    block: Any  # the one that will cache the graph
    dtypes: dict[str, Any]  # of its inputs and parameters, by the names of their Symbols
    inputs: dict[str, Any]  # the arrays that it is first called with, by the same names


def current() -> Trace | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not mx.gluon.HybridBlock._get_graph.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    pairs = zip(frame.f_locals["flatten_inputs"], frame.f_locals["flatten_args"], strict=True)
    inputs = {symbol.name: given for symbol, given in pairs if isinstance(given, mx.nd.NDArray)}
    dtypes = {name: given.dtype for name, given in inputs.items()}
    block = frame.f_locals["self"]
    # After `cast`, a parameter's Symbol may still have the old dtype.
    dtypes.update({name: parameter.dtype for name, parameter in block.collect_params().items()})
    return Trace(block, dtypes, inputs)


def dtype_of(symbol: Any) -> str | None:
    """A Symbol's dtype, if it follows from what is known so far."""
    trace, arguments = current(), symbol.list_arguments()
    known = {name: dtype for name, dtype in (trace.dtypes if trace else {}).items() if name in arguments}
    _, results, _ = symbol.infer_type_partial(**known)
    return np.dtype(results[0]).name if results and results[0] is not None else None
