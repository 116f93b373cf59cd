"""Conversions between the dtypes in memory and the two that arithmetic runs in."""

from __future__ import annotations

from llvmlite import ir

from gradsmith.kernels.cpu.vector import F32, F64, I16, I32, Vec

STORAGE: dict[str, ir.Type] = {"float16": I16, "bfloat16": I16, "float32": F32, "float64": F64}

_HALF_INFINITY = 0x7C00
_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.


def widen(raw: Vec, stored: str, compute: str) -> Vec:
    """Values as loaded from memory, in the dtype `compute` (float32 or float64)."""
    if stored == "bfloat16":
        raw = (raw.zero_extend(I32) << 16).as_float()
    elif stored == "float16":
        raw = raw.view(ir.HalfType()).to(F32) if _converts_float16(raw) else _from_float16(raw)
    return raw.to(STORAGE[compute])


def narrow(x: Vec, stored: str) -> Vec:
    """Values ready to store, rounded once, to nearest even."""
    if stored in ("float32", "float64"):
        return x.to(STORAGE[stored])
    if x.bits == 64:
        x = _round_to_odd(x).to(F32)
    if stored == "bfloat16":
        return _to_bfloat16(x)
    return x.to(ir.HalfType()).as_integer() if _converts_float16(x) else _to_float16(x)


def _converts_float16(x: Vec) -> bool:
    # For Arm, the LLVM of llvmlite 0.45 to 0.47 aborts the process on a vector of one half.
    return x.lanes > 1 if x.target.is_arm else x.target.has("f16c")


def _round_to_odd(x: Vec) -> Vec:
    """Cut a float64 to 13 bits, and set the last if anything was lost.

    That is two more than either half keeps, so the final rounding sees on which side of a tie the value
    lay, and few enough to pass through float32 unchanged, even among bfloat16's denormals.
    """
    bits, lost = x.as_integer(), (1 << 40) - 1
    return ((bits | ((bits & lost) + lost)) & ~lost).as_float()


def _shift_to_nearest_even(bits: Vec, places: int) -> Vec:
    return (bits + ((1 << (places - 1)) - 1) + (bits.lshr(places) & 1)) >> places


def _to_bfloat16(x: Vec) -> Vec:
    # All ones is a NaN, and the cheapest one to merge in. AVX-512's own conversion would flush denormals.
    return (x != x).select(-1, _shift_to_nearest_even(x.as_integer(), 16)).to(I16)


def _from_float16(raw: Vec) -> Vec:
    bits = raw.zero_extend(I32)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    denormal = (size.to(F32) * 2.0**-24).as_integer()
    result = (size < 0x400).select(denormal, (size >= _HALF_INFINITY).select(normal + _REBIAS, normal))
    return (result | ((bits ^ size) << 16)).as_float()


def _to_float16(x: Vec) -> Vec:
    size = abs(x)
    normal = _shift_to_nearest_even(size.as_integer() - _REBIAS, 13)
    # The spacing of float32 above 0.5 is float16's smallest denormal, so the addition does the rounding.
    denormal = (size + 0.5).as_integer() - x.constant(0.5).as_integer()
    result = (size < 2.0**-14).select(denormal, (size < 65536).select(normal, _HALF_INFINITY))
    result = (x != x).select(0x7E00, result)
    return (result | ((x.as_integer() >> 16) & -0x8000)).to(I16)
