"""Past 2**31 elements. The buffers are never touched but for their ends, so they take no memory."""

import mmap

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from gradsmith.compiler.graph import Graph, leaf
from gradsmith.kernels.gpu.grid import Grid
from gradsmith.kernels.gpu.kernel import Kernel
from gradsmith.kernels.layout import Access, Kind
from tests.kernels.gpu.interpreter import interpret

RUN = 2**30 + 16


def untouched(length, dtype):
    return torch.frombuffer(mmap.mmap(-1, length * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


def test_the_last_program_reaches_the_last_elements(monkeypatch):
    x, weight = leaf("x"), leaf("weight")
    full, channels = Access(Kind.FULL, "float16"), Access(Kind.REPEATED, "float32", 2, RUN)
    data, weights = untouched(2 * RUN, torch.float16), torch.tensor([1.0, 4.0])
    data[-3:] = -0.5

    def last_program(result, access):
        grid = Grid("float32", 2 * RUN, [full, channels], [access])
        kernel = Kernel(Graph("large", (x, weight), (result,)), grid.key)
        last = interpreter.TensorHandle(np.array([grid.programs - 1], np.int32), tl.int32)
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_get_program_id", lambda *axis: last)
        if access.kind is Kind.REPEATED:
            output = torch.zeros(grid.partial_shape(access))
        else:
            output = (
                untouched(RUN // 4, torch.uint8) if result.is_condition else untouched(2 * RUN, data.dtype)
            )
        interpret(getattr(kernel.module, kernel.text.name), (1,), data, weights, output, *grid.integers)
        return output

    assert last_program(x * weight, full)[-4:].tolist() == [0, -2, -2, -2]
    assert last_program(x < 0, Access(Kind.BITS))[-2:].tolist() == [0, 0b11100000]
    assert last_program(x * weight, channels).sum((0, 2)).tolist() == [0, -6]
