"""Makes a kernel a Python built-in function, which is several microseconds a call cheaper than ctypes."""

import ctypes
from collections.abc import Callable, Sequence

from llvmlite import ir

from gradsmith.kernels.cpu.code import Code
from gradsmith.kernels.cpu.geometry import Header
from gradsmith.kernels.cpu.loops import python_api
from gradsmith.kernels.cpu.target import Loaded
from gradsmith.kernels.cpu.vector import F64, I64
from gradsmith.kernels.layout import Kind

_METH_FASTCALL = 0x80
# Below this size, getting the interpreter lock back could take longer than the kernel.
SIZE_THAT_RELEASES_THE_LOCK = 8192


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    python_api("PyCFunction_NewEx")
)


def add_entry(run: Code, kinds: Sequence[Kind]) -> None:
    """Adds `entry(geometry, threads, *operands)`, which takes ints, and floats for numbers."""
    code = Code(run.function.module, run.target, "entry", 3)
    arguments = code.function.args[1]
    geometry, threads = (
        code.call(python_api("PyLong_AsVoidPtr"), I64, code.word(arguments, i)) for i in range(2)
    )
    operands = code.buffer(len(kinds))
    for slot, kind in enumerate(kinds):
        unbox, result = ("PyFloat_AsDouble", F64) if kind is Kind.NUMBER else ("PyLong_AsVoidPtr", I64)
        code.set_word(operands, slot, code.call(python_api(unbox), result, code.word(arguments, 2 + slot)))

    def finish(status: ir.Value) -> None:
        code.finish(code.call(python_api("PyLong_FromLongLong"), I64, status))

    with code.builder.if_then(
        code.test(code.word(geometry, Header.ELEMENTS), "<", SIZE_THAT_RELEASES_THE_LOCK)
    ):
        finish(code.invoke(run, geometry, threads, operands))
    state = code.call(python_api("PyEval_SaveThread"), I64)
    status = code.invoke(run, geometry, threads, operands)
    code.call(python_api("PyEval_RestoreThread"), ir.VoidType(), state)
    finish(status)


def builtin(loaded: Loaded) -> Callable[..., int]:
    definition = _MethodDef(b"kernel", loaded.address("entry"), _METH_FASTCALL, None)
    # As the function's `self`, the definition and the machine code live exactly as long as it does.
    function: Callable[..., int] = _new_function(ctypes.addressof(definition), (definition, loaded), None)
    return function
