"""Ops for learned compression."""

import math

from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.runtime.op import op


@op
def lower_bound(x: Tensor, bound: Tensor) -> Tensor:
    """max(x, bound), with a gradient that can bring `x` back from below the bound.

    `dy` passes where x >= bound or dy < 0, and `bound` gets none. The rule is not linear in `dy`.
    From Ballé et al., "Variational image compression with a scale hyperprior" (2018).
    """
    return gs.maximum(x, bound)


@lower_bound.grad
def _(dy: Tensor, x: Tensor, bound: Tensor) -> tuple[Tensor, None]:
    return gs.where((x >= bound) | (dy < 0), dy, 0), None


@op
def upper_bound(x: Tensor, bound: Tensor) -> Tensor:
    """min(x, bound), the mirror image of `lower_bound`.

    `dy` passes where x <= bound or dy > 0, and `bound` gets none. The rule is not linear in `dy`.
    """
    return gs.minimum(x, bound)


@upper_bound.grad
def _(dy: Tensor, x: Tensor, bound: Tensor) -> tuple[Tensor, None]:
    return gs.where((x <= bound) | (dy > 0), dy, 0), None


def _tail(distance: Tensor, scale: Tensor) -> Tensor:
    """The mass of a centred normal distribution above `distance`."""
    # Past the cap the tail is 0 even in float64, and an infinite argument would make its gradient NaN.
    return 0.5 * gs.erfc(gs.minimum(distance / scale * math.sqrt(0.5), 30))


@op
def gaussian_likelihood(
    x: Tensor, mean: Tensor, scale: Tensor, *, scale_bound: float = 0.11, likelihood_bound: float = 1e-9
) -> Tensor:
    """The mass of a normal distribution on [x - 0.5, x + 0.5], accurate in both tails.

    `scale` and the result each pass through `lower_bound`, with its rule, which is not linear in `dy`.
    From Ballé et al., "Variational image compression with a scale hyperprior" (2018).
    """
    # Not `abs`, whose slope of 0 at the mean would make the second derivative 0 there.
    distance, scale = gs.where(x >= mean, x - mean, mean - x), lower_bound(scale, scale_bound)
    return lower_bound(_tail(distance - 0.5, scale) - _tail(distance + 0.5, scale), likelihood_bound)
