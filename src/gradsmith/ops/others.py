"""A normalisation and a loss."""

from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.language.maths.reductions import mean
from gradsmith.runtime.op import op


@op
def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x weight / sqrt(mean(x ** 2) + eps), over the last axis, with its true gradient.

    From Zhang and Sennrich, "Root Mean Square Layer Normalization" (2019).
    """
    return _normalised(x, eps=eps) * weight


@op
def _normalised(x: Tensor, *, eps: float) -> Tensor:
    return x * gs.rsqrt(mean(x * x) + eps)


@_normalised.grad
def _(dy: Tensor, x: Tensor, *, eps: float) -> Tensor:
    # The true gradient, in a form that meets no infinity where x * x overflows.
    factor = gs.rsqrt(mean(x * x) + eps)
    unit = x * factor
    return (dy - unit * mean(dy * unit)) * factor


@op(widen=True)
def focal_loss(logits: Tensor, targets: Tensor, *, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """The binary cross entropy of each element, times (1 - p) ** gamma, where p is the target's probability.

    Positives weigh `alpha` and negatives 1 - alpha, or both 1 if `alpha` is negative. The result stays in
    float32 for half-precision logits. From Lin et al., "Focal Loss for Dense Object Detection" (2017).
    """
    entropy = targets * gs.softplus(-logits) + (1 - targets) * gs.softplus(logits)
    # Past this the sigmoids are constant, and their zero slope must not meet a gradient that has overflowed.
    held = gs.clip(logits, -750, 750)
    miss = targets * gs.sigmoid(-held) + (1 - targets) * gs.sigmoid(held)
    weight = gs.where(alpha >= 0, alpha * targets + (1 - alpha) * (1 - targets), 1)
    # Where the probability rounds to 1, a gamma below 1 would have an infinite slope.
    return weight * gs.where(miss > 0, entropy * miss**gamma, 0)
