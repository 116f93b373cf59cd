"""Gradient shapers: the identity in forward, with a gradient that is deliberately not its derivative."""

from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.runtime.op import op


@op
def scale_grad(x: Tensor, *, factor: float) -> Tensor:
    """x, with the gradient factor dy.

    From Esser et al., "Learned Step Size Quantization" (2020).
    """
    return x


@scale_grad.grad
def _(dy: Tensor, x: Tensor, *, factor: float) -> Tensor:
    return factor * dy


@op
def reverse_grad(x: Tensor, *, factor: float = 1.0) -> Tensor:
    """x, with the gradient -factor dy.

    From Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation" (2015).
    """
    return scale_grad(x, factor=-factor)


@op
def clip_grad(x: Tensor, *, limit: float) -> Tensor:
    """x, with the gradient clip(dy, -limit, limit). A NaN in `dy` passes. The rule is not linear in `dy`.

    From Graves, "Generating Sequences With Recurrent Neural Networks" (2013).
    """
    return x


@clip_grad.grad
def _(dy: Tensor, x: Tensor, *, limit: float) -> Tensor:
    return gs.clip(dy, -limit, limit)
