"""A kernel in a compiled graph: an `ops.Custom` that enters it through `entry.cc`."""

import ctypes
import functools
import math
import os
import platform
import secrets
import shutil
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mindspore import Tensor, ops
from mindspore._c_expression.typing import type_to_type_id

from gradsmith.frameworks.mindspore import cells, fusing, portable, scratch
from gradsmith.frameworks.mindspore.tensors import DTYPES, stored
from gradsmith.kernels.native import build
from gradsmith.runtime import schedule
from gradsmith.runtime.route import Pass, Spec
from gradsmith.runtime.schedule import Expand, Loop

_TOKEN = secrets.randbits(62) + 1
# MindSpore's wheels use the old `std::string`.
_FLAGS = ("-shared", "-fPIC", "-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0")


def unavailable() -> str | None:
    """Why graphs cannot run kernels here, if they cannot."""
    if sys.platform != "linux":
        return "MindSpore has custom operators on Linux only"
    if "MS_CUSTOM_AOT_WHITE_LIST" in os.environ:
        return "MS_CUSTOM_AOT_WHITE_LIST restricts the libraries that MindSpore loads"
    return None if _library() else "no C++ compiler could build their entry point"


def function(work: Pass) -> Callable[..., tuple[Tensor, ...]]:
    """The pass's schedule, printed as a function for graph mode."""
    steps, _, results = schedule.of_pass(work, schedule.Kernels())
    body, scope = [], dict[str, Any]()
    for step in steps:
        inputs = ", ".join(f"x{value}" for value in step.inputs)
        if isinstance(step, Loop):
            number = step.outputs[0]
            scope.update({f"{name}{number}": value for name, value in _scope(step).items()})
            body.append(f"parts = kernel{number}(header{number}, {inputs})")
            made = [
                f"parts[{i}]" if stored(spec).shape else f"ops.reshape(parts[{i}], ())"
                for i, spec in enumerate(step.work.outputs)
            ]
        elif isinstance(step, Expand):
            made = [f"ops.broadcast_to(ops.cast({inputs}, ms.{step.target.dtype}), {step.target.shape})"]
        else:
            made = [f"rounded(sum_to({inputs}, {step.target.shape}), ms.{step.target.dtype})"]
        body += [f"x{value} = {expression}" for value, expression in zip(step.outputs, made, strict=True)]
    header = f"def fused({', '.join(f'x{value}' for value in range(len(work.inputs)))})"
    text = cells.define(header, [*body, f"return {cells.as_tuple([f'x{value}' for value in results])}"])
    generated: Callable[..., tuple[Tensor, ...]] = portable.load(text, scope).fused
    return generated


def _scope(loop: Loop) -> dict[str, Any]:
    kernel, geometry = fusing.compiled(loop)
    outputs = [*map(stored, loop.work.outputs)]
    words = struct.pack("3q", _TOKEN, kernel.address, geometry.address)
    for spec in (*map(stored, loop.work.inputs), *outputs):
        words += struct.pack("q16s", math.prod(spec.shape), spec.dtype.encode())
    header = Tensor(np.frombuffer(words, np.int64).copy())
    # The module stays loaded, and so keeps the machine code for as long as any graph may run it.
    return {"kernel": _operator(outputs), "header": header, "compiled": (kernel, geometry)}


def _operator(outputs: Sequence[Spec]) -> ops.Custom:
    operator = ops.Custom(f"{_library()}:gradsmith_run", None, None, "aot")
    # With no axes, an output would be taken for a Python number.
    shapes = [spec.shape or (1,) for spec in outputs]
    attributes = {
        "reg_op_name": "gradsmith",
        "multi_output": True,
        "gradsmith_ranks": tuple(map(len, shapes)),
        "gradsmith_sizes": tuple(size for shape in shapes for size in shape),
        "gradsmith_dtypes": tuple(int(type_to_type_id(DTYPES[spec.dtype])) for spec in outputs),
    }
    for name, value in attributes.items():
        operator.add_prim_attr(name, value)
    return operator


@functools.cache
def _library() -> Path | None:
    """The built `entry.cc`, or None. Each process has a copy, since MindSpore opens it for each graph."""
    try:
        library = scratch.folder() / f"entry-{os.getpid()}.so"
        with build.library(Path(__file__).with_name("entry.cc"), _FLAGS, platform.platform()) as path:
            shutil.copy(path, library)
        ctypes.c_int64.in_dll(ctypes.CDLL(str(library)), "gradsmith_token").value = _TOKEN
    except (OSError, ValueError, build.NoCompiler, build.BuildFailed):
        return None
    return library
