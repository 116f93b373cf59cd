"""Five reductions of float32 values in one pass over memory, where NumPy needs five."""

import ctypes
import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from gradsmith.kernels.cpu import CannotLoad
from gradsmith.kernels.cpu.code import Code
from gradsmith.kernels.cpu.target import host, load
from gradsmith.kernels.cpu.vector import F32, Vec

_LANES, _UNROLL, _BYTES = 16, 8, 4
# Short enough for sums in float32 to be accurate.
BLOCK = 4096
# The least, the most, the sum, the sum of squares and the count of zeros.
_STARTS = (np.inf, -np.inf, 0.0, 0.0, 0.0)


@functools.cache
def loads() -> bool:
    """Whether this machine can run the kernel. NumPy gives the same figures if it cannot."""
    try:
        _compiled()
    except CannotLoad:
        return False
    return True


def reduce_blocks(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """Partial results, with the five reductions on axis 0. `values` is contiguous, and whole blocks."""
    partial = np.empty((values.size // BLOCK, len(_STARTS), _LANES), np.float32)
    partial[:] = np.array(_STARTS)[:, None]
    _compiled()[1](values.ctypes.data, len(partial), partial.ctypes.data)
    return np.ascontiguousarray(partial.swapaxes(0, 1), np.float64)


def _update(state: list[Vec], x: Vec) -> list[Vec]:
    low, high, total, squares, zeros = state
    return [
        (x < low).select(x, low),
        (x > high).select(x, high),
        total + x,
        squares + x * x,
        zeros + (x == 0.0).select(x.constant(1.0), 0.0),
    ]


@functools.cache
def _compiled() -> tuple[object, Any]:
    module = ir.Module()
    code = Code(module, host(), "reduce_blocks", 3)
    values, blocks, partial = code.function.args
    with code.loop(0, blocks) as block:
        row = code.element(partial, block, len(_STARTS) * _LANES * _BYTES)
        places = [code.add(row, index * _LANES * _BYTES) for index in range(len(_STARTS))]
        with code.loop(0, BLOCK, _LANES * _UNROLL) as offset:
            start = code.element(code.element(values, block, BLOCK * _BYTES), offset, _BYTES)
            state = [code.load_vector(place, F32, _LANES) for place in places]
            for index in range(_UNROLL):
                state = _update(
                    state, code.load_vector(code.add(start, index * _LANES * _BYTES), F32, _LANES)
                )
            for place, vector in zip(places, state, strict=True):
                code.store(place, vector.value)
    code.finish()
    # The code lives as long as `loaded` does.
    loaded = load(module, host())
    return loaded, ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(loaded.address("reduce_blocks"))
