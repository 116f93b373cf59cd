"""Spikes: a step in forward, with a surrogate slope. Each is 0 at NaN, and at 0 unless `fire_at_zero`."""

import math

from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.runtime.op import op


def _fires(x: Tensor, fire_at_zero: bool) -> Tensor:
    return x >= 0 if fire_at_zero else x > 0


@op
def spike_ste(x: Tensor, *, fire_at_zero: bool = False) -> Tensor:
    """1 where x > 0 (x >= 0 with `fire_at_zero`), else 0. `dy` passes unchanged.

    From Bengio et al., "Estimating or Propagating Gradients Through Stochastic Neurons" (2013).
    """
    return gs.surrogate(_fires(x, fire_at_zero), x)


@op
def spike_atan(x: Tensor, *, alpha: float = 2.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope (alpha / 2) / (1 + (pi alpha x / 2) ** 2).

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Fang et al., "Incorporating Learnable Membrane Time Constant to Enhance Learning of Spiking Neural
    Networks" (2021).
    """
    return _fires(x, fire_at_zero)


@spike_atan.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy * (alpha / 2 / (1 + (math.pi / 2 * alpha * x) ** 2))


@op
def spike_sigmoid(x: Tensor, *, alpha: float = 4.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope alpha sigmoid(alpha x) sigmoid(-alpha x).

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Neftci et al., "Surrogate Gradient Learning in Spiking Neural Networks" (2019).
    """
    return _fires(x, fire_at_zero)


@spike_sigmoid.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy * (alpha * gs.sigmoid(alpha * x) * gs.sigmoid(-(alpha * x)))


@op
def spike_fast_sigmoid(x: Tensor, *, alpha: float = 25.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope 1 / (alpha abs(x) + 1) ** 2.

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Zenke and Ganguli, "SuperSpike" (2018).
    """
    return _fires(x, fire_at_zero)


@spike_fast_sigmoid.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy / (alpha * abs(x) + 1) ** 2


@op
def spike_triangle(x: Tensor, *, alpha: float = 1.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope max(0, alpha - alpha ** 2 abs(x)).

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Esser et al., "Convolutional Networks for Fast, Energy-Efficient Neuromorphic Computing" (2016).
    """
    return _fires(x, fire_at_zero)


@spike_triangle.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy * gs.maximum(alpha - alpha * alpha * abs(x), 0)


@op
def spike_rect(x: Tensor, *, alpha: float = 1.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope alpha where abs(x) < 1 / (2 alpha), and 0 from that edge on.

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Wu et al., "Spatio-Temporal Backpropagation for Training High-Performance Spiking Neural Networks"
    (2018).
    """
    return _fires(x, fire_at_zero)


@spike_rect.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return gs.where(abs(x) < 1 / (2 * alpha), alpha * dy, 0)


@op
def spike_exp(x: Tensor, *, alpha: float = 1.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope (alpha / 2) exp(-alpha abs(x)).

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Shrestha and Orchard, "SLAYER: Spike Layer Error Reassignment in Time" (2018).
    """
    return _fires(x, fire_at_zero)


@spike_exp.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy * (alpha / 2 * gs.exp(-alpha * abs(x)))


@op
def spike_erf(x: Tensor, *, alpha: float = 2.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope alpha / sqrt(pi) exp(-(alpha x) ** 2).

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Wu et al., "Spatio-Temporal Backpropagation for Training High-Performance Spiking Neural Networks"
    (2018).
    """
    return _fires(x, fire_at_zero)


@spike_erf.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy * (alpha / math.sqrt(math.pi) * gs.exp(-((alpha * x) ** 2)))


@op
def spike_softsign(x: Tensor, *, alpha: float = 2.0, fire_at_zero: bool = False) -> Tensor:
    """A spike with the slope alpha / (2 (1 + alpha abs(x)) ** 2).

    The value is 1 where x > 0 (x >= 0 with `fire_at_zero`), else 0.
    From Zenke and Ganguli, "SuperSpike" (2018), scaled to an area of 1.
    """
    return _fires(x, fire_at_zero)


@spike_softsign.grad
def _(dy: Tensor, x: Tensor, *, alpha: float, fire_at_zero: bool) -> Tensor:
    return dy * (alpha / 2 / (1 + alpha * abs(x)) ** 2)
