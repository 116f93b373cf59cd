"""Quantisers: steps in forward, with a gradient that training can follow."""

from gradsmith.errors import GradsmithError
from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.language.maths.formats import FormatName, round_float
from gradsmith.runtime.op import op


@op
def sign_ste(x: Tensor, *, clip: float | None = 1.0) -> Tensor:
    """+1 where x >= 0, else -1 (at NaN too), with a straight-through gradient.

    `dy` passes where abs(x) <= clip, edges included, or everywhere if `clip` is None.
    From Courbariaux et al., "Binarized Neural Networks" (2016).
    """
    return gs.where(x >= 0, 1, -1)


@sign_ste.grad
def _(dy: Tensor, x: Tensor, *, clip: float | None) -> Tensor:
    return dy if clip is None else gs.where(abs(x) <= clip, dy, 0)


@op
def round_ste(x: Tensor) -> Tensor:
    """The nearest integer, and the even one at a tie. `dy` passes unchanged.

    From Bengio et al., "Estimating or Propagating Gradients Through Stochastic Neurons" (2013).
    """
    return gs.surrogate(gs.round(x), x)


@op
def floor_ste(x: Tensor) -> Tensor:
    """floor(x). `dy` passes unchanged, at integers too, as in `round_ste`."""
    return gs.surrogate(gs.floor(x), x)


@op
def ceil_ste(x: Tensor) -> Tensor:
    """ceil(x). `dy` passes unchanged, at integers too, as in `round_ste`."""
    return gs.surrogate(gs.ceil(x), x)


@op
def trunc_ste(x: Tensor) -> Tensor:
    """x rounded towards zero. `dy` passes unchanged, at integers too, as in `round_ste`."""
    return gs.surrogate(gs.trunc(x), x)


@op
def stochastic_round(x: Tensor) -> Tensor:
    """floor(x), plus 1 with probability x - floor(x). Integers stay as they are. `dy` passes unchanged.

    From Gupta et al., "Deep Learning with Limited Numerical Precision" (2015).
    """
    below = gs.floor(x)
    return gs.surrogate(below + (gs.uniform() < x - below), x)


@op
def clip_ste(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """clip(x, low, high). `dy` passes unchanged, outside the bounds too, and the bounds get none."""
    return gs.clip(x, low, high)


@clip_ste.grad
def _(dy: Tensor, x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, None, None]:
    return dy, None, None


@op
def approx_sign(x: Tensor) -> Tensor:
    """+1 where x >= 0, else -1, with the slope 2 max(0, 1 - abs(x)).

    From Liu et al., "Bi-Real Net" (2018).
    """
    return gs.where(x >= 0, 1, -1)


@approx_sign.grad
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * (2 * gs.maximum(1 - abs(x), 0))


@op
def swish_sign(x: Tensor, *, beta: float = 5.0) -> Tensor:
    """+1 where x >= 0, else -1, with the slope beta (2 - u tanh(u / 2)) / (1 + cosh(u)) for u = beta x.

    The slope is beta at 0, turns negative beyond abs(u) = 2.4, and fades to 0.
    From Darabi et al., "BNN+: Improved Binary Network Training" (2018).
    """
    return gs.where(x >= 0, 1, -1)


@swish_sign.grad
def _(dy: Tensor, x: Tensor, *, beta: float) -> Tensor:
    # In sigmoids, which cannot overflow. Past the clip they are 0 and 1 even in float64.
    u = gs.clip(beta * x, -800, 800)
    up, down = gs.sigmoid(u), gs.sigmoid(-u)
    return dy * (2 * beta * (2 - u * (up - down)) * up * down)


@op
def ternary_ste(x: Tensor, threshold: Tensor = 0.05, *, clip: float | None = 1.0) -> Tensor:
    """+1 where x >= threshold, -1 where x <= -threshold, else 0.

    `dy` passes where abs(x) <= clip, or everywhere if `clip` is None. `threshold` gets none.
    From Li et al., "Ternary Weight Networks" (2016).
    """
    return gs.where(x >= threshold, 1, gs.where(x <= -threshold, -1, 0))


@ternary_ste.grad
def _(dy: Tensor, x: Tensor, threshold: Tensor, *, clip: float | None) -> tuple[Tensor, None]:
    return dy if clip is None else gs.where(abs(x) <= clip, dy, 0), None


def top_level(name: str, bits: Tensor) -> Tensor:
    if bits is None or isinstance(bits, str) or (isinstance(bits, int) and not 1 <= bits <= 64):
        raise GradsmithError(f"`{name}` got `bits={bits!r}`.\nPass a number of bits from 1 to 64.")
    return 2**bits - 1


@op
def dorefa(x: Tensor, *, bits: int = 2) -> Tensor:
    """round(n clip(x, 0, 1)) / n for n = 2 ** bits - 1. `dy` passes where 0 <= x <= 1.

    From Zhou et al., "DoReFa-Net" (2016).
    """
    steps, clipped = top_level("dorefa", bits), gs.clip(x, 0, 1)
    return gs.surrogate(gs.round(steps * clipped) / steps, clipped)


@op
def pact(x: Tensor, alpha: Tensor, *, bits: int = 4) -> Tensor:
    """x clipped to [0, alpha], then rounded to 2 ** bits - 1 even steps.

    `dy` passes to x where 0 <= x < alpha, and to `alpha` where x >= alpha.
    From Choi et al., "PACT: Parameterized Clipping Activation for Quantized Neural Networks" (2018).
    """
    steps = top_level("pact", bits)
    return gs.where(alpha == 0, 0, alpha * (gs.round(steps * (gs.clip(x, 0, alpha) / alpha)) / steps))


@pact.grad
def _(dy: Tensor, x: Tensor, alpha: Tensor, *, bits: int) -> tuple[Tensor, Tensor]:
    return gs.where((x >= 0) & (x < alpha), dy, 0), gs.where(x >= alpha, dy, 0)


@op
def lsq(x: Tensor, scale: Tensor, *, qmin: float, qmax: float, grad_scale: float = 1.0) -> Tensor:
    """scale round(clip(v, qmin, qmax)) for v = x / scale, with a learnable step size.

    `dy` passes where qmin <= v <= qmax, tested before rounding. `scale` gets grad_scale dy (round(v) - v)
    there, and grad_scale dy times the nearer bound elsewhere.
    From Esser et al., "Learned Step Size Quantization" (2020).
    """
    return scale * gs.round(gs.clip(x / scale, qmin, qmax))


@lsq.grad
def _(dy: Tensor, x: Tensor, scale: Tensor, *, qmin: float, qmax: float, grad_scale: float) -> Tensor:
    v = x / scale
    inside = (v >= qmin) & (v <= qmax)
    slope = gs.where(v < qmin, qmin, gs.where(v > qmax, qmax, gs.round(v) - v))
    return gs.where(inside, dy, 0), grad_scale * dy * slope


def _level(x: Tensor, scale: Tensor, zero_point: Tensor, qmin: float, qmax: float) -> Tensor:
    """x in steps, and the zero point, as torch computes them."""
    # The reciprocal of a denormal scale is infinite.
    return gs.where(x == 0, 0, x * (1 / scale)), gs.clip(gs.round(zero_point), qmin, qmax)


@op
def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor = 0, *, qmin: float, qmax: float) -> Tensor:
    """scale (clip(round(v) + z, qmin, qmax) - z) for v = x / scale, as torch's learnable fake-quantise.

    z is `zero_point`, rounded and clipped to the range. `dy` passes where round(v) + z is in the range,
    tested after rounding; `scale` gets dy (round(v) - v) there. Elsewhere `scale` gets dy (bound - z), and
    `zero_point` gets -dy scale. Backward rounds ties as forward does, where torch's may not.
    From Jacob et al., "Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only
    Inference" (2018).
    """
    v, z = _level(x, scale, zero_point, qmin, qmax)
    return scale * (gs.clip(gs.round(v) + z, qmin, qmax) - z)


@fake_quantize.grad
def _(dy: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor, *, qmin: float, qmax: float) -> Tensor:
    v, z = _level(x, scale, zero_point, qmin, qmax)
    level = gs.round(v) + z
    inside = (level >= qmin) & (level <= qmax)
    slope = gs.where(inside, gs.round(v) - v, gs.clip(level, qmin, qmax) - z)
    return gs.where(inside, dy, 0), dy * slope, gs.where(inside, 0, -dy * scale)


@op
def qrelu(x: Tensor, *, bits: int, beta: float) -> Tensor:
    """clip(x, 0, M) for M = 2 ** bits - 1, with a gradient that fades outside the range.

    The slope is 1 where 0 <= x <= M, and exp(-(0.99432585 abs(2 x / M - 1)) ** beta) elsewhere.
    That constant is gamma(1 + 1 / beta) at beta = 100. As in CompressAI, it stays the same for another beta,
    where the paper's would change.
    From Ballé et al., "Integer Networks for Data Compression with Latent-Variable Models" (2019).
    """
    return gs.clip(x, 0, top_level("qrelu", bits))


@qrelu.grad
def _(dy: Tensor, x: Tensor, *, bits: int, beta: float) -> Tensor:
    top = top_level("qrelu", bits)
    fade = gs.exp(-((0.9943258522851727 * abs(2 * x / top - 1)) ** beta))
    return gs.where((x >= 0) & (x <= top), dy, dy * fade)


@op
def float_quantize(x: Tensor, *, format: FormatName = "e4m3") -> Tensor:
    """The nearest value of a small float format, as in `gs.round_float`. `dy` always passes unchanged.

    From Micikevicius et al., "FP8 Formats for Deep Learning" (2022).
    """
    return gs.surrogate(round_float(x, format), x)
