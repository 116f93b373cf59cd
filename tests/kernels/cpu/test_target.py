import ctypes
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from llvmlite import ir

from gradsmith.errors import GradsmithError
from gradsmith.kernels.cpu.target import Target, emit_object, host, load, undefined_symbols
from gradsmith.kernels.cpu.vector import F64

TRIPLES = [
    "x86_64-unknown-linux-gnu",
    "aarch64-unknown-linux-gnu",
    "arm64-apple-darwin",
    "x86_64-pc-windows-msvc",
    "x86_64-pc-windows-msvc-elf",
]


def scaling(factor, *callees):
    module, key = ir.Module(), ir.FunctionType(F64, [F64])
    function = ir.Function(module, key, "scale")
    builder = ir.IRBuilder(function.append_basic_block())
    (x,) = function.args
    for name in callees:
        x = builder.call(ir.Function(module, key, name), [x])
    builder.ret(builder.fmul(x, F64(factor)))
    return module


def call(loaded, x):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(loaded.address("scale"))(x)


def test_a_feature_is_matched_whole():
    target = Target("x86_64-unknown-linux-gnu", "x86-64", "+avx2,-fma,+f16c")
    assert [target.has(name) for name in ("avx2", "f16c", "avx", "fma")] == [True, True, False, False]


@pytest.mark.parametrize("triple", TRIPLES)
def test_undefined_symbols_are_found_in_each_format(triple):
    target = Target(triple, "generic", "")
    assert undefined_symbols(emit_object(scaling(3), target)) == set()
    module = scaling(3, "short", "eight_ch", "a_rather_long_name", "llvm.sin.f64")
    assert undefined_symbols(emit_object(module, target)) == {
        "short",
        "eight_ch",
        "a_rather_long_name",
        "sin",
    }


def test_an_unknown_format_is_refused():
    with pytest.raises(GradsmithError, match="ELF, Mach-O or COFF"):
        undefined_symbols(b"\0asm")


def test_load_refuses_a_call_that_the_code_generator_added():
    with pytest.raises(GradsmithError, match="outside symbols: sin"):
        load(scaling(3, "llvm.sin.f64"), host())


def test_code_lives_exactly_as_long_as_its_owner():
    loaded = load(scaling(3), host())
    engine = weakref.ref(loaded._engine)
    gc.collect()
    assert call(loaded, 7) == 21
    with pytest.raises(KeyError, match="absent"):
        loaded.address("absent")
    del loaded
    assert engine() is None


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda factor: call(load(scaling(factor), host()), 2), range(24)))
    assert results == list(range(0, 48, 2))


FORK_AND_EXIT_WHILE_COMPILING = """
import os, signal, threading, time
from llvmlite import ir
from gradsmith.kernels.cpu.target import host, load

def compile_one():
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "nothing")
    ir.IRBuilder(function.append_basic_block()).ret_void()
    return load(function.module, host())

def compile_for_ever():
    while True:
        compile_one()

kept = compile_one()
threading.Thread(target=compile_for_ever, daemon=True).start()
for _ in range(8):
    time.sleep(0.005)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(0 if compile_one().address("nothing") else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_fork_and_exit_while_another_thread_compiles():
    subprocess.run([sys.executable, "-c", FORK_AND_EXIT_WHILE_COMPILING], check=True, timeout=60)


WITH_AN_OLD_LLVMLITE = """
import llvmlite
from gradsmith.kernels import cpu

llvmlite.__version__ = "0.44.0"
assert cpu.unavailable() == "llvmlite 0.44.0 is older than 0.45"
"""


def test_an_old_llvmlite_is_not_used():
    subprocess.run([sys.executable, "-c", WITH_AN_OLD_LLVMLITE], check=True, timeout=60)
