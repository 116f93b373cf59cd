"""One record for each op of the catalogue: its mathematics, as textbooks write it, in mpmath."""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp


class Record(NamedTuple):
    value: Callable  # (*inputs)
    # (dy, *inputs) -> a gradient for each input. None for an op whose gradient is its derivative.
    gradients: Callable | None = None
    others: tuple = ()  # for each input after the first, the values to cycle through
    options: tuple = ()


def sign(x):
    return 1 if x >= 0 else -1


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def normal(x):
    """mpmath cannot take the largest arguments, where the result is 0 or 1 in any dtype."""
    return mp.ncdf(clip(x, -60, 60))


def clip(x, low, high):
    return min(max(x, low), high)


def sloped(value, slope, **options):
    return Record(value, lambda dy, x: [dy * slope(x)], options=tuple(options.items()))


def spike(slope, **options):
    return sloped(lambda x: int(x > 0), slope, **options)


def e4m3(x):
    gap = mp.mpf(2) ** (mp.floor(mp.log(max(abs(x), 2**-6), 2)) - 3)
    return clip(mp.nint(x / gap) * gap, -448, 448)


def elu(x, alpha):
    return x if x > 0 else alpha * mp.expm1(x)


def bounded(dy, x, bound):
    return dy if x >= bound or dy < 0 else 0


def lsq_gradients(dy, x, scale):
    v = x / scale
    inside = -4 <= v <= 3
    return [dy * inside, dy / 2 * (mp.nint(v) - v if inside else clip(v, -4, 3))]


def fake_quantize_gradients(dy, x, scale, zero):
    level = mp.nint(x / scale) + zero
    if -4 <= level <= 3:
        return [dy, dy * (mp.nint(x / scale) - x / scale), 0]
    return [0, dy * (clip(level, -4, 3) - zero), -dy * scale]


def mass(x, mean, scale):
    return normal((0.5 - abs(x - mean)) / scale) - normal((-0.5 - abs(x - mean)) / scale)


def likelihood_gradients(dy, x, mean, scale):
    used = max(scale, mp.mpf(0.11))
    dy = bounded(dy, mass(x, mean, used), 1e-9)
    high, low = (x - mean + 0.5) / used, (x - mean - 0.5) / used
    dx = dy * (mp.npdf(high) - mp.npdf(low)) / used
    return [dx, -dx, bounded(dy * (low * mp.npdf(low) - high * mp.npdf(high)) / used, scale, 0.11)]


def snake_gradients(dy, x, alpha):
    if alpha == 0:
        return [dy, dy * x * x]
    angle = alpha * x
    return [dy * (1 + mp.sin(2 * angle)), dy * (x * mp.sin(2 * angle) / alpha - (mp.sin(angle) / alpha) ** 2)]


SELU_SCALE, SELU_ALPHA = 1.0507009873554804934, 1.6732632423543772848
RANGE = (("qmin", -4), ("qmax", 3))


def focal(x, t):
    entropy = t * mp.log1p(mp.exp(-x)) + (1 - t) * mp.log1p(mp.exp(x))
    return (t / 4 + (1 - t) * 3 / 4) * entropy * (t * logistic(-x) + (1 - t) * logistic(x)) ** 2


RECORDS = {
    "focal_loss": Record(focal, others=((0, 1, 0.25),)),
    "jump_relu": Record(
        lambda x, t: x * (x > t),
        lambda dy, x, t: [dy * (x > t), -dy * t * 2 * (abs(x - t) < 0.25)],
        others=((0.5, 1, 3),),
        options=(("bandwidth", 0.5),),
    ),
    "sign_ste": sloped(sign, lambda x: abs(x) <= 1),
    "lower_bound": Record(max, lambda dy, x, bound: [bounded(dy, x, bound), 0], ([0.5, -1, 0],)),
    "rbf": Record(lambda x: mp.exp(-x * x)),
    "leaky_relu": sloped(lambda x: x if x > 0 else x / 100, lambda x: 1 if x > 0 else 0.01),
    "prelu": Record(
        lambda x, weight: x if x > 0 else weight * x,
        lambda dy, x, weight: [dy, 0] if x > 0 else [dy * weight, dy * x],
        ([0.25, -0.5, 0],),
    ),
    "elu": sloped(lambda x: elu(x, 0.5), lambda x: 1 if x > 0 else mp.exp(x) / 2, alpha=0.5),
    "rrelu": sloped(lambda x: x if x > 0 else x * 11 / 48, lambda x: 1 if x > 0 else 11 / 48),
    "round_ste": sloped(mp.nint, lambda x: 1),
    "float_quantize": sloped(e4m3, lambda x: 1),
    "floor_ste": sloped(mp.floor, lambda x: 1),
    "ceil_ste": sloped(mp.ceil, lambda x: 1),
    "trunc_ste": sloped(lambda x: sign(x) * mp.floor(abs(x)), lambda x: 1),
    "clip_ste": Record(clip, lambda dy, x, low, high: [dy, 0, 0], ([-1, 0], [0.5, 1, 3])),
    "upper_bound": Record(min, lambda dy, x, bound: [dy * (x <= bound or dy > 0), 0], ([0.5, -1, 0],)),
    "approx_sign": sloped(sign, lambda x: 2 * max(0, 1 - abs(x))),
    "swish_sign": sloped(sign, lambda x: 5 * (2 - 5 * x * mp.tanh(5 * x / 2)) / (1 + mp.cosh(5 * x))),
    "ternary_ste": Record(
        lambda x, threshold: 1 if x >= threshold else -1 if x <= -threshold else 0,
        lambda dy, x, threshold: [dy * (abs(x) <= 1), 0],
        ([0.5],),
    ),
    "dorefa": sloped(lambda x: mp.nint(3 * clip(x, 0, 1)) / 3, lambda x: 0 <= x <= 1),
    "pact": Record(
        lambda x, alpha: alpha and mp.nint(15 * clip(x, 0, alpha) / alpha) * alpha / 15,
        lambda dy, x, alpha: [dy * (0 <= x < alpha), dy * (x >= alpha)],
        ([1, 4, 0],),
    ),
    "lsq": Record(
        lambda x, scale: scale * mp.nint(clip(x / scale, -4, 3)),
        lsq_gradients,
        ([1, 0.25, 0.5],),
        (*RANGE, ("grad_scale", 0.5)),
    ),
    "fake_quantize": Record(
        lambda x, scale, zero: scale * (clip(mp.nint(x / scale) + zero, -4, 3) - zero),
        fake_quantize_gradients,
        ([1, 0.25, 0.5], [0, 1]),
        RANGE,
    ),
    "qrelu": sloped(
        lambda x: clip(x, 0, 3),
        lambda x: 1 if 0 <= x <= 3 else mp.exp(-((0.9943258522851727 * abs(2 * x / 3 - 1)) ** 2)),
        bits=2,
        beta=2,
    ),
    "scale_grad": sloped(lambda x: x, lambda x: 0.25, factor=0.25),
    "reverse_grad": sloped(lambda x: x, lambda x: -1),
    "clip_grad": Record(lambda x: x, lambda dy, x: [clip(dy, -0.75, 0.75)], options=(("limit", 0.75),)),
    "spike_ste": sloped(lambda x: int(x >= 0), lambda x: 1, fire_at_zero=True),
    "spike_atan": spike(lambda x: 1 / (1 + (mp.pi * x) ** 2)),
    "spike_sigmoid": spike(lambda x: 4 * logistic(4 * x) * logistic(-4 * x)),
    "spike_fast_sigmoid": spike(lambda x: 1 / (25 * abs(x) + 1) ** 2),
    "spike_triangle": spike(lambda x: max(0, 2 - 4 * abs(x)), alpha=2),
    "spike_rect": spike(lambda x: abs(x) < 0.5),
    "spike_exp": spike(lambda x: 1.5 * mp.exp(-3 * abs(x)), alpha=3),
    "spike_erf": spike(lambda x: 2 / mp.sqrt(mp.pi) * mp.exp(-4 * x * x)),
    "spike_softsign": spike(lambda x: 1 / (1 + 2 * abs(x)) ** 2),
    "gelu": Record(lambda x: x * normal(x)),
    "gelu tanh": Record(
        lambda x: x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + 0.044715 * x**3))),
        options=(("approximate", "tanh"),),
    ),
    "silu": Record(lambda x: x * logistic(x)),
    "mish": Record(lambda x: x * mp.tanh(mp.log1p(mp.exp(x)))),
    "selu": sloped(
        lambda x: SELU_SCALE * elu(x, SELU_ALPHA),
        lambda x: SELU_SCALE * (1 if x > 0 else SELU_ALPHA * mp.exp(x)),
    ),
    "hard_swish": sloped(
        lambda x: x * clip(x + 3, 0, 6) / 6, lambda x: 0 if x <= -3 else 1 if x >= 3 else x / 3 + 0.5
    ),
    "squared_relu": Record(lambda x: max(x, 0) ** 2),
    "snake": Record(
        lambda x, alpha: x + (mp.sin(alpha * x) ** 2 / alpha if alpha else 0),
        snake_gradients,
        ([1, -0.5, 0],),
    ),
    "swiglu": Record(lambda gate, up: gate * logistic(gate) * up, others=([0.5, -1, 0],)),
    "geglu": Record(lambda gate, up: gate * normal(gate) * up, others=([0.5, -1, 0],)),
    "dynamic_tanh": Record(
        lambda x, alpha, weight, bias: weight * mp.tanh(alpha * x) + bias,
        others=([0.5, 2], [1.5, -1, 0], [0.25]),
    ),
    "gaussian_likelihood": Record(
        lambda x, mean, scale: max(mass(x, mean, max(scale, mp.mpf(0.11))), 1e-9),
        likelihood_gradients,
        ([0, 0.25], [1, 0.0625, 2.5]),
    ),
}
