"""Runs a Gluon Block for `gs.diff`, on borrowed weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx

from gradsmith.adapters.models import preserved
from gradsmith.adapters.recording import Array, Forward
from gradsmith.frameworks.mxnet.tensors import classic
from gradsmith.frameworks.mxnet.tools import models


@contextmanager
def borrowed(blocks: Sequence[Any], weights: Sequence[Any]) -> Iterator[None]:
    """Inside, each Parameter has arrays of its own. One that had none yet has none afterwards."""
    with preserved(weights):
        for weight in filter(models.is_ready, weights):
            weight._init_impl(weight.list_data()[0], weight.list_ctx()[:1])
        yield


def assign(weight: Any, values: Array) -> None:
    data = _array(values, weight.dtype, _context([weight]))
    weight._shape, weight._deferred_init = data.shape, ()
    # Unlike `set_data`, this takes another shape too, and a Parameter that has not been initialised.
    weight._init_impl(data, [data.ctx])


def set_training(block: Any, training: bool) -> None:
    """The mode is not a Block's own in MXNet, so the tape sets it."""


def random_state() -> bytes:
    return b""


def entry(block: Any) -> Callable[..., None]:
    """Blocks take no keywords."""
    return lambda *args: None


def _context(weights: Sequence[Any]) -> Any:
    return next((weight.list_ctx()[0] for weight in weights if models.is_ready(weight)), mx.current_context())


def _array(values: Array, dtype: Any, context: Any) -> Any:
    if mx.is_np_array():
        return mx.np.array(values, dtype, context)
    # Outside NumPy's shape semantics, a scalar has one axis.
    return mx.nd.array(values.reshape(values.shape or 1), context, dtype)


class Tape:
    def __init__(self, model: Any, training: bool):
        self._context, self._training = _context(list(model.collect_params().values())), training
        self._taps: list[tuple[Any, Callable[[Array], None]]] = []

    def run(self, forward: Forward, weights: Sequence[Any]) -> list[Array | None]:
        for weight in filter(models.is_ready, weights):
            weight.zero_grad()
        with mx.autograd.record(self._training):
            roots = [(classic(tensor), values) for tensor, values in forward()]
            # Backward refuses a head that is in no graph, as a constant would be.
            heads = [mx.nd.broadcast_add(tensor, self._leaf(tensor)) for tensor, _ in roots]
        if heads:
            upstream = [
                mx.nd.array(values.reshape(tensor.shape), tensor.ctx, tensor.dtype)
                for tensor, values in roots
            ]
            mx.autograd.backward(heads, upstream, train_mode=self._training)
        while self._taps:
            leaf, deliver = self._taps.pop()
            deliver(models.to_numpy(leaf.grad))
        return [models.to_numpy(weight.grad()) if models.is_ready(weight) else None for weight in weights]

    def _leaf(self, like: Any) -> Any:
        with mx.autograd.pause():
            zero = mx.nd.zeros_like(like)
        zero.attach_grad()
        return zero

    def constant(self, values: Array, dtype: str) -> Any:
        with mx.autograd.pause():
            return _array(values, dtype, self._context)

    def tap(self, tensor: Any, deliver: Callable[[Array], None]) -> Any:
        """Only of a constant: there are no backward hooks, and `attach_grad` cuts the graph."""
        if not mx.autograd.is_recording():
            return None
        tensor.attach_grad()
        self._taps.append((tensor, deliver))
        return tensor * 1

    def hold(self, tensor: Any) -> Any:
        """MXNet refuses to modify a recorded array in place."""
        return tensor if mx.autograd.is_recording() else tensor.detach()
