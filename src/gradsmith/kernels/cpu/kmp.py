"""A `Pool` on Intel's or LLVM's OpenMP runtime, whose own functions start with `__kmpc`.

Kernels start their threads with GCC's `GOMP_parallel`. On Windows those runtimes lack it, so this module
compiles a function that takes the same arguments.
"""

import ctypes
import functools

from llvmlite import ir

from gradsmith.kernels.cpu import target
from gradsmith.kernels.cpu.code import Code
from gradsmith.kernels.cpu.geometry import Pool
from gradsmith.kernels.cpu.vector import I32, I64

_FUNCTIONS = (
    "__kmpc_global_thread_num",
    "__kmpc_push_num_threads",
    "__kmpc_fork_call",
    "omp_get_thread_num",
    "omp_get_num_threads",
)
_KMP_IDENT_KMPC = 2


class _Location(ctypes.Structure):
    """The runtime's `ident_t`, which tells a profiler where in the source a parallel region is."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_LOCATION = _Location((0, _KMP_IDENT_KMPC, 0, 0), b";gradsmith;kernel;0;0;;")


def pool_of(library: ctypes.CDLL) -> Pool | None:
    try:
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
    except AttributeError:
        return None
    return Pool(_parallel(*addresses[:3]).address("parallel"), *addresses[3:])


@functools.cache  # which also keeps the machine code
def _parallel(global_thread_number: int, push_team_size: int, fork: int) -> target.Loaded:
    """Compiles `parallel(worker, job, threads, flags)`, which calls `worker(job)` on each thread."""
    module, location = ir.Module(), I64(ctypes.addressof(_LOCATION))

    # The runtime puts two thread numbers before the arguments that it passes on.
    each = Code(module, target.host(), "each", 4)
    each.call(each.function.args[2], I64, each.function.args[3])
    each.finish()

    code = Code(module, target.host(), "parallel", 4)
    worker, job, threads, _ = code.function.args
    caller = code.call(global_thread_number, I32, location)
    code.call(push_team_size, ir.VoidType(), location, caller, code.builder.trunc(threads, I32))
    variadic = ir.FunctionType(ir.VoidType(), [I64, I32, each.function.type], var_arg=True)
    code.builder.call(
        code.builder.inttoptr(I64(fork), variadic.as_pointer()),
        [location, I32(2), each.function, worker, job],
    )
    code.finish()
    return target.load(module, target.host())
