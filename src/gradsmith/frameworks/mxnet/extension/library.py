"""The extension as a library: loading extension.cc into MXNet, and calling its operator."""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, MXNetError, check_call

from gradsmith.errors import GradsmithError, warn
from gradsmith.frameworks.mxnet.extension import queries, steps
from gradsmith.frameworks.mxnet.form import Form, write
from gradsmith.kernels.native import build

# The extension uses MXNet's C++ classes, whose layout is known for one release and compiler (old_abi.cc).
_MXNET_VERSION = "1.9.1"
_MADE_BY_GCC_4 = "_ZNSt17_Function_handlerIFvPN4nnvm9NodeAttrsEEPS3_E9_M_invokeERKSt9_Any_dataS2_"
_FLAGS = (
    "-std=c++17 -O1 -ftree-vectorize -w -shared -fPIC -fvisibility=hidden -fno-strict-aliasing "
    "-fno-access-control -Wl,-z,defs,-Bsymbolic -D_GLIBCXX_USE_CXX11_ABI=0 "
    "-DMSHADOW_STAND_ALONE=1 -DMSHADOW_USE_F16C=0 -DMSHADOW_USE_SSE=0 -DDMLC_LOG_STACK_TRACE=0"
)
_KEYS = ["call", "numbers"]
_loading = threading.Lock()
_raised = threading.local()
_written = functools.cache(write)


class _FromExtension(GradsmithError, MXNetError):  # type: ignore[misc]
    """What MXNet raises when the extension fails with a message that starts with our error's name."""

    def __init__(self, message: str):
        super().__init__(message.removeprefix("GradsmithError: "))


def unavailable() -> str | None:
    """Why the extension cannot be used, if it cannot. The first call builds and loads it."""
    with _loading:
        return _load()


def on_arrays(form: Form, arrays: Sequence[Any], numbers: Sequence[float]) -> Any:
    values = [_written(form), _text(numbers)]
    _raised.error = None
    try:
        return mx.nd._internal._imperative_invoke(_operator(), arrays, _KEYS, values, None, False, False)
    except MXNetError:
        error, _raised.error = _raised.error, None
        if error is None:
            raise
    raise error


def on_symbols(form: Form, symbols: Sequence[Any], numbers: Sequence[float]) -> Any:
    # Written afresh, since the op may have got its import name after its first call.
    attributes = {"call": write(form), **({"numbers": _text(numbers)} if numbers else {})}
    with mx.AttrScope() as scope:
        attributes = scope.get(attributes)
    name = node_name(form.definition.name)
    return mx.sym._internal._symbol_creator(
        _operator(), symbols, None, list(attributes), list(attributes.values()), name, False
    )


def node_name(hint: str) -> str:
    """A name that no other node has, under the prefix of the current block."""
    if not hasattr(mx.name.NameManager._current, "value"):
        mx.name.NameManager._current.value = mx.name.NameManager()
    return str(mx.name.NameManager._current.value.get(None, hint if hint.isidentifier() else "op"))


def _text(numbers: Sequence[float]) -> str:
    return " ".join(map(repr, numbers))


@functools.cache
def _operator() -> int | None:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(b"gradsmith", ctypes.byref(handle)))
    return handle.value


@functools.cache
def _load() -> str | None:
    if mx.__version__ != _MXNET_VERSION or not hasattr(_LIB, _MADE_BY_GCC_4):
        return f"gradsmith's extension needs a wheel of MXNet {_MXNET_VERSION} for x86-64 Linux"
    try:
        library = _library()
    except build.NoCompiler as error:
        return f"gradsmith's extension cannot be built: {error}"
    except (build.BuildFailed, OSError, RuntimeError) as error:
        reason = f"gradsmith's extension cannot be built or loaded: {error}"
        warn(f"Ops use MXNet's built-in operators, because {reason}.\nSet CXX to a C++17 compiler.")
        return reason
    steps.use_library(library)
    mx.base.register_error("GradsmithError", _FromExtension)
    library.gradsmith_register(_ASK)
    return None


def _library() -> ctypes.CDLL:
    libmxnet = os.path.realpath(_LIB._name)
    arguments = [*_FLAGS.split(), f"-I{mx.libinfo.find_include_path()}", libmxnet]
    built_for = f"{os.confstr('CS_GNU_LIBC_VERSION')} {os.path.getsize(libmxnet)}"
    source, included = (Path(__file__).with_name(name) for name in ("extension.cc", "old_abi.cc"))
    with build.library(source, arguments, built_for + included.read_text()) as path:
        return ctypes.CDLL(str(path))


_Reply = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
_Ask = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, _Reply, ctypes.c_void_p
)


def _answer(topic: int, question: int, size: int, reply: Any, sink: int) -> int:
    try:
        validity, content = queries.answer(queries.Topic(topic), ctypes.string_at(question, size))
    except BaseException as error:  # nothing can be raised through C++
        _raised.error = error
        message = str(error) if isinstance(error, GradsmithError) else repr(error)
        validity, content = queries.Validity.ERROR, message.encode(errors="replace")
    reply(sink, content, len(content))
    return validity


# The extension keeps only its address.
_ASK = _Ask(_answer)
