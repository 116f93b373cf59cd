"""Run a function of vectors over NumPy arrays."""

import ctypes
import itertools
import platform
from contextlib import contextmanager

import numpy as np
import pytest
from llvmlite import ir

from gradsmith.kernels.cpu.target import Target, host, load
from gradsmith.kernels.cpu.vector import F32, F64, I16, I32, I64, Vec

BASELINE = Target("x86_64-unknown-linux-gnu", "x86-64", "")
AVX512 = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx2,+avx,+fma,+f16c,+sse4.1")
AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon")

RUNNABLE = {"host": host()}
if platform.machine() in ("x86_64", "AMD64"):
    RUNNABLE["baseline"] = Target(host().triple, "x86-64", "")

ELEMENTS = {"float32": F32, "float64": F64, "uint16": I16, "int32": I32, "int64": I64}


def build(function, dtypes, target, lanes):
    """A module whose `run(count, out, *inputs)` applies the function to `count` whole vectors."""
    module = ir.Module()
    run = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * (2 + len(dtypes))), "run")
    count, out, *inputs = run.args
    entry, loop, done = (run.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    builder.branch(loop)
    builder.position_at_end(loop)
    index = builder.phi(I64)

    def pointer(address, element):
        first = builder.gep(builder.inttoptr(address, element.as_pointer()), [builder.mul(index, I64(lanes))])
        return builder.bitcast(first, ir.VectorType(element, lanes).as_pointer())

    elements = [ELEMENTS[np.dtype(dtype).name] for dtype in dtypes]
    loads = [builder.load(pointer(*pair), align=1) for pair in zip(inputs, elements, strict=True)]
    result = function(*(Vec(builder, value, target) for value in loads))
    builder.store(result.value, pointer(out, result.element), align=1)
    following = builder.add(index, I64(1))
    index.add_incoming(I64(0), entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), loop, done)
    builder.position_at_end(done)
    builder.ret_void()
    return module, next(name for name, element in ELEMENTS.items() if element == result.element)


def jit(function, dtypes, target=RUNNABLE["host"], lanes=32):
    """The function, as one of equally long 1-D arrays."""
    module, result_dtype = build(function, dtypes, target, lanes)
    loaded = load(module, target)
    key = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(dtypes)))

    def call(*arrays):
        size = len(arrays[0])
        count = -(-size // lanes)
        padded = [np.resize(np.asarray(a, d), count * lanes) for a, d in zip(arrays, dtypes, strict=True)]
        out = np.empty(count * lanes, result_dtype)
        key(loaded.address("run"))(count, out.ctypes.data, *(a.ctypes.data for a in padded))
        return out[:size]

    return call


def apply(function, *arrays, target=RUNNABLE["host"], lanes=32):
    return jit(function, [a.dtype for a in arrays], target, lanes)(*arrays)


def assert_identical(actual, expected):
    """Equal, with the same sign of zero; any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@contextmanager
def unloadable_kernels(after=0):
    """Each new kernel, past the first few, needs a symbol that cannot be linked."""
    count = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradsmith.kernels.cpu._warned", set())
        patch.setattr(
            "gradsmith.kernels.cpu.target.undefined_symbols",
            lambda code: {"absent"} if next(count) >= after else set(),
        )
        yield
