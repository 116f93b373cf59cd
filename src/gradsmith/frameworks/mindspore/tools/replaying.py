"""The adapter through which `gs.diff` and `gs.record` run a MindSpore Cell on borrowed weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, final

import mindspore as ms

from gradsmith import adapters
from gradsmith.adapters.models import Array, NoiseSource, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.mindspore.tools import models, noise, watching


class Replayer(models.Interceptor, adapters.Replayer):
    """MindSpore's `Replayer`, which assigns to the weights themselves and later assigns them back."""

    advice: ClassVar[Mapping[str, str]] = {
        "input-grad": "In MindSpore, `bprop` must use `dout`, not `out`, and calling `.construct` skips it.",
        "not-called": "`.construct` skips a Cell's `bprop`.",
        "not-loaded": "Make it a `Parameter` with `requires_grad=False`, or load with `load_state_dict`.",
    }
    checkpoint_suffix = ".ckpt"
    loader = "ms.load_param_into_net(model, ms.load_checkpoint(path))"
    replaces_noise = True

    def borrow(self, cells: Sequence[Any], weights: Sequence[Any], undo: Undo) -> None:
        models.run_one_at_a_time(undo)
        for cell in cells:
            undo.callback(self.set_training, cell, cell.training)
        for weight in weights:
            undo.callback(self.assign, weight, self.array(weight))

    def assign(self, weight: Any, values: Array) -> None:
        # Unlike `set_data`, this takes another shape too.
        weight.assign_value(self.tensor(values, self.dtype_of(weight)))

    def replace_noise(self, source: NoiseSource, undo: Undo) -> None:
        noise.replace(source, undo)

    def save(self, cell: Any, path: Path) -> None:
        # Given the Cell, MindSpore 2.10 would leave its buffers out.
        buffers = {id(buffer) for buffer in cell.buffers()}
        saved = {name: one for name, one in cell.state_dict().items() if id(one) in buffers}
        ms.save_checkpoint(cell, str(path), append_dict=saved)

    def load(self, cell: Any, path: Path) -> None:
        ms.load_param_into_net(cell, ms.load_checkpoint(str(path)))

    def is_container(self, cell: Any) -> bool:
        return type(cell) is ms.nn.Cell and "construct" not in vars(cell)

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
