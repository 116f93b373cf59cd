"""Puts a kernel in a compiled graph, as an `ops.Custom` that enters it through `entry.c`."""

import atexit
import ctypes
import functools
import math
import os
import secrets
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from mindspore import Tensor, ops

from gradsmith.frameworks.mindspore import cells, portable
from gradsmith.frameworks.mindspore.fusing import Compiled
from gradsmith.frameworks.mindspore.tasks import Task
from gradsmith.frameworks.mindspore.tensors import DTYPES

_TOKEN = secrets.randbits(62) + 1


def unavailable() -> str | None:
    """Why graphs cannot run kernels here, if they cannot."""
    if sys.platform != "linux":
        return "MindSpore has custom operators on Linux only"
    if "MS_CUSTOM_AOT_WHITE_LIST" in os.environ:
        return "MS_CUSTOM_AOT_WHITE_LIST restricts the libraries that MindSpore loads"
    return None if _library() else "no C compiler could build their entry point"


def function(task: Task) -> Callable[..., tuple[Tensor, ...]]:
    """A function for graph mode, from the task's inputs to its outputs."""
    compiled = Compiled(task)
    outputs = [spec.stored for spec in task.outputs]
    words = struct.pack("3q", _TOKEN, compiled.kernel.address, compiled.geometry.address)
    for spec in (*compiled.inputs, *outputs):
        words += struct.pack("q16s", math.prod(spec.stored.shape), spec.stored.dtype.encode())
    shapes, dtypes = tuple(spec.shape for spec in outputs), tuple(DTYPES[spec.dtype] for spec in outputs)
    is_single = len(outputs) == 1
    kernel = ops.Custom(
        f"{_library()}:gradsmith_run",
        shapes[0] if is_single else shapes,
        dtypes[0] if is_single else dtypes,
        "aot",
    )
    names = [f"x{position}" for position in range(len(task.inputs))]
    arguments = [
        f"ops.broadcast_to(ops.cast({name}, ms.{task.compute}), {task.shape})"
        if i in compiled.expanded
        else name
        for i, name in enumerate(names)
    ]
    call = f"kernel(header, {', '.join(arguments)})"
    text = cells.define(
        f"def fused({', '.join(names)})", [f"return ({call},)" if is_single else f"return {call}"]
    )
    # The module stays loaded, and so keeps the machine code for as long as any graph may run it.
    scope = {"kernel": kernel, "header": Tensor(np.frombuffer(words, np.int64).copy()), "compiled": compiled}
    generated: Callable[..., tuple[Tensor, ...]] = portable.load(text, scope).fused
    return generated


@functools.cache
def _library() -> Path | None:
    """Building takes a tenth of a second, so each process has its own copy, and there is no cache."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="gradsmith-"))
        atexit.register(_remove, folder, os.getpid())
        library = folder / "entry.so"
        compiler = shlex.split(os.environ.get("CC") or "cc")
        arguments = ["-O1", "-shared", "-fPIC", Path(__file__).with_name("entry.c"), "-o", library]
        subprocess.run([*compiler, *arguments], check=True, capture_output=True)
        ctypes.c_int64.in_dll(ctypes.CDLL(str(library)), "gradsmith_token").value = _TOKEN
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
    return library


def _remove(folder: Path, owner: int) -> None:
    """A forked child leaves the folder to its parent."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
