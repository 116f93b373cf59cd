"""Runs the GPU's kernels and launch code on CPU tensors, in Triton's interpreter.

TRITON_INTERPRET counts when Triton is imported, and would stop the rest of the process from compiling. So
this enters the interpreter for one launch at a time, and leaves nothing behind.
"""

import math
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from gradsmith.frameworks.torch.fused import gpu
from gradsmith.kernels.gpu.kernel import Kernel
from gradsmith.language.config import _KERNELS, kernels_enabled
from tests.kernels.gpu.watching import watching

# True, as far as gradsmith cares. It is part of a route's key, so these routes never serve the CPU kernels.
INTERPRETED = "in the interpreter"


def _on_arrays(function):
    def call(*tensors):
        # libdevice neither promotes nor takes bare numbers.
        floats = tensors[:1] if function is np.ldexp else tensors
        assert {tensor.dtype for tensor in floats} in ({tl.float32}, {tl.float64})
        widest = max(tensors, key=lambda tensor: len(tensor.shape))
        result = function(*(tensor.handle.data for tensor in tensors)).astype(floats[0].handle.data.dtype)
        dtype = floats[0].dtype
        kind = tl.block_type(dtype, widest.shape) if widest.shape else dtype
        return tl.tensor(interpreter.TensorHandle(result, dtype), kind)

    return call


_SAME_NAME = "floor ceil trunc rint exp expm1 log log1p tanh sin cos fmod"
_FUNCTIONS = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: np.frompyfunc(getattr(math, name), 1, 1) for name in ("erf", "erfc")},
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "pow": np.power,
    "atan": np.arctan,
    "logb": lambda x: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(abs(x))),
    "ldexp": np.ldexp,
}
# The interpreter has no libdevice. The tests of the PTX cover the real one.
LIBDEVICE = SimpleNamespace(**{name: _on_arrays(function) for name, function in _FUNCTIONS.items()})

_cast = interpreter.InterpreterBuilder.cast_impl


def _cast_to_nearest(builder, value, target):
    """Triton 3.9's interpreter truncates to bfloat16, where a GPU rounds to nearest even."""
    pair = value.dtype.scalar, target.scalar
    if pair == (tl.float32, tl.bfloat16):
        return interpreter.TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    if pair == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
    return _cast(builder, value, target)


def _splat(builder, target, value):
    """Triton 3.9's interpreter turns a scalar comparison into floats when it broadcasts it."""
    return interpreter.TensorHandle(np.full(target.shape, value.data, value.data.dtype), value.dtype.scalar)


def _fenced(access, mask_position, buffers):
    """`access`, the interpreter's load or store, for addresses inside the kernel's own operands only."""
    starts, ends = np.array(buffers, np.uint64).T[:, :, None]

    def checked(builder, pointers, *arguments):
        used = pointers.data[np.broadcast_to(arguments[mask_position].data, pointers.data.shape)]
        assert ((starts <= used) & (used < ends)).any(0).all(), "the kernel went outside its operands"
        return access(builder, pointers, *arguments)

    return checked


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def interpret(kernel, grid, *arguments, **options):
    """Runs a `@triton.jit` function."""
    builder = interpreter.InterpreterBuilder
    spans = [_span(argument) for argument in arguments if torch.is_tensor(argument)]
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setitem(kernel.fn.__globals__, "libdevice", LIBDEVICE)
        # The interpreter takes over only the modules that the kernel's globals name, and `tl.max` uses this
        # one.
        patch.setitem(kernel.fn.__globals__, "_core", tl.core)
        patch.setattr(JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        patch.setattr(builder, "cast_impl", _cast_to_nearest)
        patch.setattr(builder, "create_splat", _splat)
        for mask_position, name in enumerate(("create_masked_load", "create_masked_store")):
            patch.setattr(builder, name, _fenced(getattr(builder, name), mask_position, spans))
        # Not InterpretedFunction, which would rewrite the source first.
        interpreter.GridExecutor(kernel.fn, kernel.arg_names, grid)(*arguments, **options)


def _load(kernel):
    function = getattr(kernel.module, kernel.text.name)
    return lambda programs: partial(interpret, function, (programs,))


@contextmanager
def interpreted(**how):
    """As `watching`, and inside it CPU tensors go where CUDA tensors would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "serves", lambda device: kernels_enabled() == INTERPRETED)
        patch.setattr(Kernel, "load", _load)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        token = _KERNELS.set(INTERPRETED)
        try:
            with watching(**how) as log:
                yield log
        finally:
            _KERNELS.reset(token)
