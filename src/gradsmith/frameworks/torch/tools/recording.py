"""Runs a torch Module for `gs.record` and `gs.diff`, on borrowed weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith.adapters.recording import Array, Forward
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.tools import models


@contextmanager
def borrowed(modules: Sequence[nn.Module], weights: Sequence[Tensor]) -> Iterator[None]:
    """Inside, the weights are copies and the generator is forked, so that nothing lasts."""
    if not all(map(models.is_ready, weights)):
        raise GradsmithError(
            "The model has a lazy module whose weights do not exist yet.\nCall it once first."
        )
    kept = [weight.data for weight in weights]
    gpus = sorted({weight.device.index for weight in weights if weight.is_cuda})
    try:
        with torch.inference_mode(False), torch.random.fork_rng(gpus):
            for weight in weights:
                weight.data = weight.data.clone()
            yield
    finally:
        for weight, data in zip(weights, kept, strict=True):
            weight.data = data


def assign(weight: Tensor, values: Array) -> None:
    weight.data = torch.tensor(values, dtype=weight.dtype, device=weight.device)


def set_training(module: nn.Module, training: bool) -> None:
    module.training = training


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(number)


def random_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad


def entry(module: nn.Module) -> Callable[..., Any]:
    return module.forward


class Tape:
    def __init__(self, model: nn.Module, training: bool):
        self._device = next((one.device for one in (*model.parameters(), *model.buffers())), None)
        # Every tap adds this, so one gradient asks for them all. Minus zero changes no value at all.
        self._anchor = torch.tensor(-0.0, requires_grad=True)

    def run(self, forward: Forward, weights: Sequence[Tensor]) -> list[Array | None]:
        with torch.enable_grad():
            roots = [(tensor, values) for tensor, values in forward() if tensor.requires_grad]
        if not roots:
            return [None] * len(weights)
        upstream = [torch.tensor(values).to(tensor).reshape(tensor.shape) for tensor, values in roots]
        tensors = [tensor for tensor, _ in roots]
        gradients = torch.autograd.grad(tensors, [self._anchor, *weights], upstream, allow_unused=True)
        return [None if gradient is None else models.to_numpy(gradient) for gradient in gradients[1:]]

    def constant(self, values: Array, dtype: str) -> Tensor:
        return torch.tensor(values, dtype=getattr(torch, dtype), device=self._device)

    def tap(self, tensor: Tensor, deliver: Callable[[Array], None]) -> Tensor | None:
        if not torch.is_grad_enabled():
            return None

        def arrive(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[0] is not None and (values := models.to_numpy(gradients[0])) is not None:
                deliver(values.copy())

        result = tensor + self._anchor.to(tensor.dtype)
        assert result.grad_fn is not None
        result.grad_fn.register_prehook(arrive)
        return result

    def hold(self, tensor: Tensor) -> Tensor:
        return tensor.clone()
