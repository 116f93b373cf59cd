"""Runs a MindSpore Cell for `gs.record` and `gs.diff`, on borrowed weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np

from gradsmith.adapters.recording import Array, Forward
from gradsmith.frameworks.mindspore.tools import models, watching


@contextmanager
def borrowed(cells: Sequence[Any], weights: Sequence[Any]) -> Iterator[None]:
    """Puts the weights, the modes and the generator back afterwards."""
    kept = [models.to_numpy(weight).copy() for weight in weights]
    modes, state = [cell.training for cell in cells], ms.get_rng_state().copy()
    try:
        yield
    finally:
        for weight, values in zip(weights, kept, strict=True):
            assign(weight, values)
        for cell, training in zip(cells, modes, strict=True):
            set_training(cell, training)
        ms.set_rng_state(state)


def assign(weight: Any, values: Array) -> None:
    # Unlike `set_data`, this takes another shape too.
    weight.assign_value(_tensor(values, weight.dtype))


def set_training(cell: Any, training: bool) -> None:
    cell.add_flags(training=training)


def seed(number: int) -> None:
    ms.manual_seed(number)


def random_state() -> bytes:
    """Of `mint`'s generator. The older random operators each have a state of their own."""
    return bytes(ms.get_rng_state().asnumpy().tobytes())


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor._requires_grad)


def entry(cell: Any) -> Any:
    return cell.construct


def _tensor(values: Array, dtype: Any) -> Any:
    return ms.Tensor(np.array(values), dtype)


class Tape:
    def __init__(self, model: Any, training: bool):
        self._anchor: Any = None

    def run(self, forward: Forward, weights: Sequence[Any]) -> list[Array | None]:
        def loss(anchor: Any) -> Any:
            # Every tap adds this, so one gradient asks for them all.
            total = self._anchor = anchor
            for tensor, values in forward():
                wide = tensor if tensor.dtype == ms.float64 else tensor.astype(ms.float32)
                product = wide * _tensor(values.reshape(tensor.shape), wide.dtype)
                total = total + product.sum().astype(ms.float32)
            return total

        with models.recovering():
            # Minus zero changes no value at all.
            gradients = ms.grad(loss, 0, list(weights) or None)(ms.Tensor(-0.0, ms.float32))
        return [models.to_numpy(gradient).copy() for gradient in gradients[1]] if weights else []

    def constant(self, values: Array, dtype: str) -> Any:
        return _tensor(values, getattr(ms, "bool_" if dtype == "bool" else dtype))

    def tap(self, tensor: Any, deliver: Callable[[Array], None]) -> Any:
        if not watching.grad_enabled():
            return None
        result = tensor + self._anchor.astype(tensor.dtype)
        result.register_hook(lambda gradient: deliver(models.to_numpy(gradient).copy()))
        return result

    def hold(self, tensor: Any) -> Any:
        return tensor * 1
