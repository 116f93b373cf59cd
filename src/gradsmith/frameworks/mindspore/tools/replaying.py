"""The adapter through which `gs.diff` and `gs.record` run a MindSpore Cell on borrowed weights."""

from collections.abc import Callable, Sequence
from typing import Any, final

import mindspore as ms

from gradsmith import adapters
from gradsmith.adapters.models import Array, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.mindspore.tools import models, watching


class Replayer(models.Interceptor, adapters.Replayer):
    """MindSpore's `Replayer`, which assigns to the weights themselves and later assigns them back."""

    def borrow(self, cells: Sequence[Any], weights: Sequence[Any], undo: Undo) -> None:
        for cell in cells:
            undo.callback(self.set_training, cell, cell.training)
        for weight in weights:
            undo.callback(self.assign, weight, self.array(weight))

    def assign(self, weight: Any, values: Array) -> None:
        # Unlike `set_data`, this takes another shape too.
        weight.assign_value(self.tensor(values, self.dtype_of(weight)))

    def set_training(self, cell: Any, training: bool) -> None:
        cell.add_flags(training=training)

    def forward_of(self, cell: Any) -> Any:
        return cell.construct

    def tape(self, cell: Any, training: bool) -> adapters.Tape:
        return _Tape(self)


@final
class _Tape(adapters.Tape):
    """MindSpore's `Tape`, which differentiates one weighted sum of all the roots."""

    def __init__(self, adapter: Replayer):
        self._adapter = adapter
        self._anchor: Any = None

    def run(self, forward: Callable[[], Roots], weights: Sequence[Any]) -> list[Array | None]:
        def loss(anchor: Any) -> Any:
            # Every tap adds this, so one gradient asks for them all.
            total = self._anchor = anchor
            for tensor, values in forward():
                wide = tensor if tensor.dtype == ms.float64 else tensor.astype(ms.float32)
                product = wide * self.constant(values.reshape(tensor.shape), self._adapter.dtype_of(wide))
                total = total + product.sum().astype(ms.float32)
            return total

        with models.recovering():
            # Minus zero changes no value at all.
            gradients = ms.grad(loss, 0, list(weights) or None)(ms.Tensor(-0.0, ms.float32))
        return [self._adapter.array(gradient) for gradient in gradients[1]] if weights else []

    def constant(self, values: Array, dtype: str) -> Any:
        return self._adapter.tensor(values, dtype)

    def tap(self, tensor: Any, deliver: Callable[[Array], None]) -> Any:
        if not watching.Watcher().grad_enabled():
            return None
        result = tensor + self._anchor.astype(tensor.dtype)
        result.register_hook(lambda gradient: deliver(self._adapter.array(gradient)))
        return result

    def hold(self, tensor: Any) -> Any:
        return tensor * 1
