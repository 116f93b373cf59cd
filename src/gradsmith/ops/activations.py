"""Activations with their true gradients. A rule is written out where the chain rule could overflow."""

import math

from gradsmith.errors import GradsmithError
from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.runtime.op import op


@op
def leaky_relu(x: Tensor, *, slope: float = 0.01) -> Tensor:
    """x where x > 0, else slope * x. At 0 the gradient is the negative side's.

    From Maas et al., "Rectifier Nonlinearities Improve Neural Network Acoustic Models" (2013).
    """
    return prelu(x, slope)


@op
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """x where x > 0, else weight * x. At 0 the gradient is the negative side's.

    `weight` broadcasts as in NumPy; in a layer, `gs.Param(..., axis=1)` lines it up with the channels.
    From He et al., "Delving Deep into Rectifiers" (2015).
    """
    return gs.where(x > 0, x, weight * x)


@op
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """x where x > 0, else alpha * (exp(x) - 1). At 0 the gradient is the negative side's.

    From Clevert et al., "Fast and Accurate Deep Network Learning by Exponential Linear Units" (2015).
    """
    return gs.where(x > 0, x, alpha * gs.expm1(x))


@op
def rrelu(x: Tensor, *, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    """`leaky_relu` with a slope drawn per element between `lower` and `upper` in training, else their mean.

    Backward uses the drawn slope.
    From Xu et al., "Empirical Evaluation of Rectified Activations in Convolutional Network" (2015).
    """
    return prelu(x, lower + (upper - lower) * gs.uniform() if training else (lower + upper) / 2)


@op
def rbf(x: Tensor) -> Tensor:
    """exp(-x ** 2), with its true gradient."""
    return gs.exp(-(x * x))


@op
def _normal_share(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "none":
        return 0.5 * gs.erfc(x * -math.sqrt(0.5))
    if approximate == "tanh":
        # Past the clip the share is 0 or 1 even in float64, and further out the cube would overflow.
        x = gs.clip(x, -30, 30)
        return gs.sigmoid(x * (math.sqrt(8 / math.pi) * (1 + 0.044715 * x * x)))
    raise GradsmithError(f"`gelu` got `approximate={approximate!r}`.\nPass 'none' or 'tanh'.")


@op
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """x Phi(x), where Phi is the normal distribution function. It is accurate in the negative tail.

    With `approximate="tanh"`, Phi(x) is (1 + tanh(sqrt(2 / pi) (x + 0.044715 x ** 3))) / 2.
    From Hendrycks and Gimpel, "Gaussian Error Linear Units" (2016).
    """
    return x * _normal_share(x, approximate=approximate)


@gelu.grad
def _(dy: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    (density,) = _normal_share.vjp(1, x, approximate=approximate)
    return dy * (_normal_share(x, approximate=approximate) + x * density)


@op
def silu(x: Tensor) -> Tensor:
    """x sigmoid(x), also called swish. It tends to 0 below.

    From Elfwing et al., "Sigmoid-Weighted Linear Units for Neural Network Function Approximation in
    Reinforcement Learning" (2017).
    """
    return x * gs.sigmoid(x)


@silu.grad
def _(dy: Tensor, x: Tensor) -> Tensor:
    return dy * (gs.sigmoid(x) * (1 + x * gs.sigmoid(-x)))


def _mish_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x capped where the gate has reached 1, e = exp of that, and n, for which the gate is n / (n + 2)."""
    capped = gs.where(x > 21, 21, x)
    e = gs.exp(capped)
    return capped, e, e * (e + 2)


@op
def mish(x: Tensor) -> Tensor:
    """x tanh(softplus(x)), computed with one exponential. It tends to 0 below.

    From Misra, "Mish: A Self Regularized Non-Monotonic Activation Function" (2019).
    """
    _, _, n = _mish_parts(x)
    return x * (n / (n + 2))


@mish.grad
def _(dy: Tensor, x: Tensor) -> Tensor:
    capped, e, n = _mish_parts(x)
    return dy * ((n * (n + 2) + capped * (4 * e * (e + 1))) / (n + 2) ** 2)


@op
def selu(x: Tensor) -> Tensor:
    """1.0507 elu(x, alpha=1.6733). At 0 the gradient is the negative side's.

    From Klambauer et al., "Self-Normalizing Neural Networks" (2017).
    """
    return 1.0507009873554805 * elu(x, alpha=1.6732632423543772)


@op
def hard_swish(x: Tensor) -> Tensor:
    """x clip(x + 3, 0, 6) / 6. At the kinks the gradient is the outer side's: 0 at -3, and 1 at 3.

    From Howard et al., "Searching for MobileNetV3" (2019).
    """
    return gs.where(x <= -3, 0, gs.where(x >= 3, x, x * (x + 3) / 6))


@op
def squared_relu(x: Tensor) -> Tensor:
    """max(x, 0) ** 2. The gradient at 0 is 0.

    From So et al., "Primer: Searching for Efficient Transformers for Language Modeling" (2021).
    """
    return gs.where(x <= 0, 0, x**2)


def _snake_parts(x: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """The angle, and its sine over alpha, which tends to x."""
    # An angle that overflows has lost its phase, so any other will do.
    angle = gs.where(abs(alpha * x) == math.inf, 1, alpha * x)
    return angle, gs.where(abs(angle) < 1e-10, x, gs.sin(angle) / alpha)


@op
def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """x + sin(alpha x) ** 2 / alpha. At alpha = 0 the value is x, and `alpha` gets dy x ** 2.

    From Ziyin et al., "Neural Networks Fail to Learn Periodic Functions and How to Fix It" (2020).
    """
    angle, ratio = _snake_parts(x, alpha)
    return x + ratio * gs.sin(angle)


@snake.grad
def _(dy: Tensor, x: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    angle, ratio = _snake_parts(x, alpha)
    sine, cosine = gs.sin(angle), gs.cos(angle)
    return dy * (1 + 2 * sine * cosine), dy * (ratio * (x * cosine - ratio / 2) * 2)


@op
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) up, as one op, so that backward keeps no intermediate.

    From Shazeer, "GLU Variants Improve Transformer" (2020).
    """
    return silu(gate) * up


@op
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """gelu(gate) up, with the exact `gelu`.

    From Shazeer, "GLU Variants Improve Transformer" (2020).
    """
    return gelu(gate) * up


@op
def dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """weight tanh(alpha x) + bias, which stands in for layer normalisation. Every input gets its gradient.

    From Zhu et al., "Transformers without Normalization" (2025).
    """
    return weight * gs.tanh(alpha * x) + bias


@op
def jump_relu(x: Tensor, threshold: Tensor, *, bandwidth: float = 0.001) -> Tensor:
    """x where x > threshold, else 0, with a gradient that can learn the threshold.

    `dy` passes where x > threshold. `threshold` gets -dy threshold / bandwidth where x is within bandwidth /
    2 of it. From Rajamanoharan et al., "Jumping Ahead" (2024).
    """
    return gs.where(x > threshold, x, 0)


@jump_relu.grad
def _(dy: Tensor, x: Tensor, threshold: Tensor, *, bandwidth: float) -> tuple[Tensor, Tensor]:
    is_near = abs(x - threshold) < bandwidth / 2
    return gs.where(x > threshold, dy, 0), gs.where(is_near, -dy * (threshold / bandwidth), 0)
