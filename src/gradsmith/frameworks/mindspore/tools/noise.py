"""The replacement of MindSpore's random draws by noise from a recording.

Every random function and layer that runs on the CPU comes down to one of the primitives here. Those of `mint`
do not run there, and are left alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import ops

from gradsmith.adapters.models import NoiseKind, NoiseSource
from gradsmith.adapters.undo import Undo

# (the kind, the shape) -> a tensor of noise, or None
_Draw = Callable[[NoiseKind, tuple[int, ...]], Any]


def replace(source: NoiseSource, undo: Undo) -> None:
    def draw(kind: NoiseKind, shape: tuple[int, ...]) -> Any:
        # These primitives keep their own state, so a recomputed call really does draw anew.
        values = source(kind, tuple(shape), object())
        return None if values is None else ms.Tensor(values.astype("float32"))

    for kind, replaced in _PRIMITIVES.items():
        own = vars(kind).get("__call__")
        undo.callback(_restore, kind, own)
        kind.__call__ = _replacing(kind.__call__, partial(replaced, draw))


def _restore(kind: type, own: Any) -> None:
    if own is not None:
        kind.__call__ = own  # type: ignore[method-assign]
    elif "__call__" in vars(kind):
        del kind.__call__


def _replacing(real: Callable[..., Any], replaced: Callable[..., Any]) -> Callable[..., Any]:
    def call(primitive: Any, *args: Any) -> Any:
        # The primitive runs too, so that it checks its arguments.
        result = real(primitive, *args)
        found = replaced(primitive, result, *args)
        return result if found is None else found

    return call


def _standard(kind: NoiseKind, draw: _Draw, primitive: Any, result: Any, shape: Any) -> Any:
    return draw(kind, result.shape)


def _bernoulli(draw: _Draw, primitive: Any, result: Any, x: Any, p: Any) -> Any:
    noise = draw("uniform", result.shape)
    return None if noise is None else (noise < p).astype(result.dtype)


def _dropout(shared: int, draw: _Draw, primitive: Any, result: Any, x: Any) -> Any:
    """The last `shared` axes share one draw."""
    keep, (_, mask) = primitive.keep_prob, result
    if (noise := draw("uniform", (*x.shape[: x.ndim - shared], *[1] * shared))) is None:
        return None
    kept = ops.broadcast_to(noise < keep, x.shape)
    # Some devices pack the mask into bits, which only the primitive's own backward reads.
    mask = kept.astype(mask.dtype) if mask.shape == x.shape else mask
    return (x * kept.astype(x.dtype) / (keep or 1)).astype(x.dtype), mask


_PRIMITIVES: dict[Any, Callable[..., Any]] = {
    ops.UniformReal: partial(_standard, "uniform"),
    ops.StandardNormal: partial(_standard, "normal"),
    ops.Bernoulli: _bernoulli,
    ops.Dropout: partial(_dropout, 0),
    ops.Dropout2D: partial(_dropout, 2),
    ops.Dropout3D: partial(_dropout, 3),
}
