"""Turn an LLVM module into machine code for one processor, and load it."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import binding as llvm
from llvmlite import ir

from gradsmith.kernels.cpu import CannotLoad

_compiling = threading.RLock()


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's terms. `features` reads like "+avx2,+fma,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        """Whether `features` turns this one on. What `cpu` only implies does not count."""
        return f",+{feature}," in f",{self.features},"

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


class Loaded:
    """Machine code in memory. It is freed with this object, so keep it for as long as an address is used."""

    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self._engine = engine

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        if not address:
            raise KeyError(name)
        return address


@functools.cache
def host() -> Target:
    triple = llvm.get_process_triple()
    if os.name == "nt":
        triple += "-elf"  # LLVM's in-memory linker reads only ELF on Windows.
    return Target(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def emit_object(module: ir.Module, target: Target, more_ir: str = "") -> bytes:
    """Generate an object file, with no optimisation passes."""
    text = f"{module}\n{more_ir}"
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with _compiling, llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        machine = _shared_machine(target)
        parsed.triple = target.triple
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        code: bytes = machine.emit_object(parsed)
    return code


def load(module: ir.Module, target: Target) -> Loaded:
    """Compile a module that needs no outside symbol, and make it callable."""
    code = emit_object(module, target, _stack_probe())
    if missing := undefined_symbols(code):
        # The linker would accept these in silence, and the first call would crash.
        raise CannotLoad(
            f"A kernel for {target.cpu} ({target.triple}) needs outside symbols: "
            f"{', '.join(sorted(missing))}.\nSet GRADSMITH_KERNELS=0 to run without kernels."
        )
    with _compiling:
        empty = llvm.parse_assembly("")
        empty.triple = target.triple
        # llvmlite's memory manager keeps code and constants in one block, as the small code model needs.
        engine = llvm.create_mcjit_compiler(empty, _new_machine(target), use_lmm=True)
        engine.remove_module(empty)  # Or the code generator would run again, on nothing.
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    return Loaded(engine)


@functools.cache
def _stack_probe() -> str:
    """IR that defines `__chkstk` on Windows for x86-64, as a jump to the system's.

    Windows grows a stack one page at a time, so a function with a larger frame calls this to touch each page.
    llvmlite 0.50 aborts the process when it is asked to link to the system's directly.
    """
    if sys.platform != "win32" or host().is_arm:
        return ""
    llvm.initialize_native_asmparser()
    address = ctypes.cast(ctypes.CDLL("ntdll")["__chkstk"], ctypes.c_void_p).value
    return f'module asm "__chkstk: movabsq ${address}, %r11; jmpq *%r11"'


def undefined_symbols(object_bytes: bytes) -> set[str]:
    """The symbols that a 64-bit little-endian ELF, Mach-O or COFF object uses and does not define."""
    if object_bytes.startswith(b"\x7fELF\x02\x01"):
        return set(_undefined_in_elf(object_bytes))
    if object_bytes.startswith(b"\xcf\xfa\xed\xfe"):
        return set(_undefined_in_macho(object_bytes))
    if object_bytes.startswith((b"\x64\x86", b"\x64\xaa")):
        return set(_undefined_in_coff(object_bytes)) - {"_fltused"}  # A marker that no code refers to.
    raise CannotLoad(
        "Kernels need a 64-bit little-endian ELF, Mach-O or COFF platform.\n"
        "Set GRADSMITH_KERNELS=0 to run without them."
    )


def _undefined_in_elf(data: bytes) -> Iterator[str]:
    symbol_table = 2
    start, stride, count = struct.unpack_from("<Q10xHH", data, 40)
    sections = [struct.unpack_from("<4xI16xQQI", data, start + i * stride) for i in range(count)]
    for kind, offset, size, strings in sections:
        if kind == symbol_table:
            for name, section in struct.iter_unpack("<I2xH16x", data[offset : offset + size]):
                if name and not section:
                    yield _string_at(data, sections[strings][1] + name)


def _undefined_in_macho(data: bytes) -> Iterator[str]:
    symbol_table, undefined_external = 2, 1
    position = 32
    for _ in range(struct.unpack_from("<I", data, 16)[0]):
        command, size = struct.unpack_from("<II", data, position)
        if command == symbol_table:
            offset, count, strings = struct.unpack_from("<III", data, position + 8)
            for name, kind in struct.iter_unpack("<IB11x", data[offset : offset + 16 * count]):
                if kind & 0xEF == undefined_external:
                    yield _string_at(data, strings + name).removeprefix("_")
        position += size


def _undefined_in_coff(data: bytes) -> Iterator[str]:
    position, count = struct.unpack_from("<II", data, 8)
    strings = position + 18 * count
    while position < strings:
        name, section, extra_records = struct.unpack_from("<8s4xh3xB", data, position)
        if not section:
            is_long = name.startswith(bytes(4))
            offset = strings + int.from_bytes(name[4:], "little")
            yield _string_at(data, offset) if is_long else name.rstrip(b"\0").decode()
        position += 18 * (1 + extra_records)


def _string_at(data: bytes, offset: int) -> str:
    return data[offset : data.index(b"\0", offset)].decode()


def _new_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _shared_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return _new_machine(target)


def _lock_llvm() -> None:
    _compiling.acquire()
    llvm.ffi.lib._lock.__enter__()  # Any thread takes this one when it frees machine code.


def _unlock_llvm() -> None:
    llvm.ffi.lib._lock.__exit__()
    _compiling.release()


# A child forked in the middle of another thread's compilation would inherit locks that nobody releases.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_llvm, after_in_parent=_unlock_llvm, after_in_child=_unlock_llvm)
# A daemon thread must not be inside LLVM while its static destructors run.
atexit.register(_compiling.acquire)
