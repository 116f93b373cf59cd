"""Puts a kernel in a compiled graph, as an `ops.Custom` that enters it through `entry.cc`."""

import ctypes
import functools
import math
import os
import secrets
import shlex
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from mindspore import Tensor, ops
from mindspore._c_expression.typing import type_to_type_id

from gradsmith.frameworks.mindspore import cells, portable, scratch
from gradsmith.frameworks.mindspore.fusing import Compiled
from gradsmith.frameworks.mindspore.tasks import Spec, Task
from gradsmith.frameworks.mindspore.tensors import DTYPES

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


def function(task: Task) -> Callable[..., tuple[Tensor, ...]]:
    """A function for graph mode, from the task's inputs to its outputs."""
    compiled = Compiled(task)
    outputs = [spec.stored for spec in task.outputs]
    words = struct.pack("3q", _TOKEN, compiled.kernel.address, compiled.geometry.address)
    for spec in (*compiled.inputs, *outputs):
        words += struct.pack("q16s", math.prod(spec.stored.shape), spec.stored.dtype.encode())
    names = [f"x{position}" for position in range(len(task.inputs))]
    arguments = [
        f"ops.broadcast_to(ops.cast({name}, ms.{task.compute}), {task.shape})"
        if i in compiled.expanded
        else name
        for i, name in enumerate(names)
    ]
    results = [
        f"parts[{i}]" if spec.shape else f"ops.reshape(parts[{i}], ())" for i, spec in enumerate(outputs)
    ]
    body = [f"parts = kernel(header, {', '.join(arguments)})", f"return {cells.as_tuple(results)}"]
    text = cells.define(f"def fused({', '.join(names)})", body)
    # The module stays loaded, and so keeps the machine code for as long as any graph may run it.
    scope = {
        "kernel": _operator(outputs),
        "header": Tensor(np.frombuffer(words, np.int64).copy()),
        "compiled": compiled,
    }
    generated: Callable[..., tuple[Tensor, ...]] = portable.load(text, scope).fused
    return generated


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
    """Building takes about half a second, so each process has its own copy, and there is no cache."""
    try:
        library = scratch.folder() / f"entry-{os.getpid()}.so"
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        arguments = [*_FLAGS, str(Path(__file__).with_name("entry.cc")), "-o", str(library)]
        subprocess.run([*compiler, *arguments], check=True, capture_output=True)
        ctypes.c_int64.in_dll(ctypes.CDLL(str(library)), "gradsmith_token").value = _TOKEN
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
    return library
