"""The adapter through which `gs.diff` and `gs.record` run a torch Module on borrowed weights."""

from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from gradsmith import adapters
from gradsmith.adapters.models import Array, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.tools import models


class Replayer(models.Interceptor, adapters.Replayer):
    """torch's `Replayer`, which swaps each weight's `.data`."""

    def borrow(self, modules: Sequence[nn.Module], weights: Sequence[Tensor], undo: Undo) -> None:
        if not all(map(self.is_ready, weights)):
            raise GradsmithError(
                "The model has a lazy module whose weights do not exist yet.\nCall it once first."
            )
        for weight in weights:
            undo.callback(setattr, weight, "data", weight.data)
        undo.enter_context(torch.inference_mode(False))
        for weight in weights:
            weight.data = weight.data.clone()

    def assign(self, weight: Tensor, values: Array) -> None:
        weight.data = self.tensor(values, self.dtype_of(weight), weight.data)

    def set_training(self, module: nn.Module, training: bool) -> None:
        module.training = training

    def forward_of(self, module: nn.Module) -> Callable[..., Any]:
        return module.forward

    def tape(self, module: nn.Module, training: bool) -> adapters.Tape:
        return _Tape(self, module)


@final
class _Tape(adapters.Tape):
    """torch's `Tape`."""

    def __init__(self, adapter: Replayer, module: nn.Module):
        self._adapter = adapter
        self._like = next((one.data for one in (*module.parameters(), *module.buffers())), None)
        # Every tap adds this, so one gradient asks for them all. Minus zero changes no value at all.
        self._anchor = torch.tensor(-0.0, requires_grad=True)

    def run(self, forward: Callable[[], Roots], weights: Sequence[Tensor]) -> list[Array | None]:
        with torch.enable_grad():
            roots = [(tensor, values) for tensor, values in forward() if tensor.requires_grad]
        if not roots:
            return [None] * len(weights)
        upstream = [torch.tensor(values).to(tensor).reshape(tensor.shape) for tensor, values in roots]
        tensors = [tensor for tensor, _ in roots]
        gradients = torch.autograd.grad(tensors, [self._anchor, *weights], upstream, allow_unused=True)
        return [None if gradient is None else self._adapter.to_numpy(gradient) for gradient in gradients[1:]]

    def constant(self, values: Array, dtype: str) -> Tensor:
        return self._adapter.tensor(values, dtype, self._like)

    def tap(self, tensor: Tensor, deliver: Callable[[Array], None]) -> Tensor | None:
        if not torch.is_grad_enabled():
            return None

        def arrive(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[0] is not None and (values := self._adapter.to_numpy(gradients[0])) is not None:
                deliver(values.copy())

        result = tensor + self._anchor.to(tensor.dtype)
        assert result.grad_fn is not None
        result.grad_fn.register_prehook(arrive)
        return result

    def hold(self, tensor: Tensor) -> Tensor:
        return tensor.clone()
