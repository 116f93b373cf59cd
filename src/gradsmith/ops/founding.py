"""The founding ops: a binariser, a bound, and the leaky family."""

from gradsmith.language import maths as gs
from gradsmith.language.maths import Tensor
from gradsmith.language.op import op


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
def rbf(x: Tensor) -> Tensor:
    """exp(-x ** 2), with its true gradient."""
    return gs.exp(-(x * x))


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
