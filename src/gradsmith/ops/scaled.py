"""Quantisers that take their scale from a row, a group or the whole tensor. Zeros stay zeros."""

from typing import Literal

from gradsmith.errors import GradsmithError
from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.language.maths.formats import FormatName, exp2, exponent, format_named, nearest, round_float
from gradsmith.language.maths.reductions import amax, amin, mean, mean_by_first_axis
from gradsmith.ops.quantisers import sign_ste, top_level
from gradsmith.runtime.op import op

# From Dettmers et al., "QLoRA" (2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)


@op
def absmax_quantize(x: Tensor, *, bits: int = 8, axis: int | None = -1, group: int | None = None) -> Tensor:
    """clip(round(a x), -q - 1, q) / a, for q = 2 ** (bits - 1) - 1 and a = q / max(amax abs(x), 1e-5).

    `dy` passes unchanged. At 8 bits these are the activations of Wang et al., "BitNet" (2023).
    """
    top = (top_level("absmax_quantize", bits) - 1) / 2
    if not top:
        raise GradsmithError(
            "`absmax_quantize` needs at least 2 bits.\nFor 1 bit, use `xnor_weight` or `sign_ste`."
        )
    factor = top / gs.maximum(amax(abs(x), axis, group=group), 1e-5)
    # No element is larger than the amax, so there is nothing to clip.
    return gs.surrogate(gs.round(x * factor) / factor, x)


@op
def minmax_quantize(x: Tensor, *, bits: int = 4, axis: int | None = -1, group: int | None = None) -> Tensor:
    """round((x - low) / a) a + low, for a = max(high - low, 1e-6) / (2 ** bits - 1).

    `low` and `high` are the amin and the amax. `dy` passes unchanged.
    From Jacob et al., "Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only
    Inference" (2018).
    """
    # In halves, which changes no bit and keeps the range from overflowing.
    low, high = (reduce(x, axis, group=group) * 0.5 for reduce in (amin, amax))
    step = gs.maximum(high - low, 1e-6 / 2) / top_level("minmax_quantize", bits)
    return gs.surrogate((gs.round((x * 0.5 - low) / step) * step + low) * 2, x)


@op
def bitnet_weight(w: Tensor) -> Tensor:
    """clip(round(a w), -1, 1) / a, for a = 1 / max(the mean of abs(w) over all axes, 1e-5).

    `dy` passes unchanged. From Ma et al., "The Era of 1-bit LLMs" (2024).
    """
    factor = 1 / gs.clip(mean(abs(w), None), 1e-5, 2.0**126)
    return gs.surrogate(gs.clip(gs.round(w * factor), -1, 1) / factor, w)


@op
def xnor_weight(w: Tensor, *, clip: float | None = 1.0) -> Tensor:
    """`sign_ste(w)` times the mean of abs(w) over all axes but the first.

    The gradient is the sign's, with the mean held constant. From Rastegari et al., "XNOR-Net" (2016).
    """
    return sign_ste(w, clip=clip) * gs.stop_gradient(mean_by_first_axis(abs(w)))


@op
def mx_quantize(
    x: Tensor, *, format: FormatName = "e2m1", group: int = 32, scale: Literal["floor", "ceil"] = "floor"
) -> Tensor:
    """s round_float(x / s), where each group along the last axis has a power of two s.

    s lies between 2 ** -127 and 2 ** 127. "floor" gives the group's amax the format's largest exponent, and
    "ceil" takes the smallest s with which nothing saturates. `dy` passes unchanged.
    From Rouhani et al., "Microscaling Data Formats for Deep Learning" (2023).
    """
    largest, target = amax(abs(x), group=group), format_named(format)
    if scale == "floor":
        power = exponent(largest) - target.max_exponent
    elif scale == "ceil":
        ratio = largest / target.largest
        power = exponent(ratio) + (ratio > exp2(exponent(ratio)))
    else:
        raise GradsmithError(f'`mx_quantize` got the unknown `scale` {scale!r}.\nPass "floor" or "ceil".')
    power = gs.clip(power, -127, 127)
    return gs.surrogate(round_float(x * exp2(-power), format) * exp2(power), x)


@op
def nvfp4_quantize(x: Tensor) -> Tensor:
    """x in e2m1, with a scale in e4m3 for each 16 along the last axis, and another for the whole tensor.

    The tensor's is t = amax / (448 * 6), and a group's is its amax / 6 / t, held to [2 ** -6, 448].
    `dy` passes unchanged. From NVIDIA, "Pretraining Large Language Models with NVFP4" (2025).
    """
    # Below this bound, the reciprocal of the two scales would overflow.
    whole = gs.maximum(amax(abs(x), None) / (448 * 6), 2.0**-120)
    block = round_float(gs.clip(amax(abs(x), group=16) / 6 / whole, 2**-6, 448), "e4m3")
    return gs.surrogate(round_float(x * (1 / whole / block), "e2m1") * (block * whole), x)


@op
def nf4_quantize(x: Tensor, *, group: int = 64) -> Tensor:
    """Each group's amax, times the nearest of NF4's 16 levels to x / amax. Groups lie along the last axis.

    `dy` passes unchanged. From Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs" (2023).
    """
    largest = amax(abs(x), group=group)
    return gs.surrogate(nearest(x / gs.where(largest > 0, largest, 1), NF4_LEVELS) * largest, x)
