"""The adapter through which `gs.diff` and `gs.record` run a torch Module on borrowed weights and noise."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradsmith import adapters
from gradsmith.adapters.models import Array, Member, NoiseKind, NoiseSource, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.tools import models


class Replayer(models.Interceptor, adapters.Replayer):
    """torch's `Replayer`, which swaps each weight's `.data`."""

    loader = "model.load_state_dict(torch.load(path))"
    replaces_noise = True

    def require_visible(self, model: nn.Module, tool: str) -> None:
        super().require_visible(model, tool)
        if not all(map(self.is_ready, (*model.parameters(), *model.buffers()))):
            raise GradsmithError(
                "The model has a lazy module whose weights do not exist yet.\nCall it once first."
            )

    def members(self, module: nn.Module) -> Iterator[Member]:
        """Buffers are not persistent in a module whose own `state_dict` is empty, as in Brevitas."""
        members = super().members(module)
        if type(module).state_dict is nn.Module.state_dict or module._parameters or module._modules:
            return members
        saved = module.state_dict()
        return (member._replace(persistent=member.persistent and bool(saved)) for member in members)

    def borrow(self, modules: Sequence[nn.Module], weights: Sequence[Tensor], undo: Undo) -> None:
        for weight in weights:
            undo.callback(setattr, weight, "data", weight.data)
        undo.enter_context(torch.inference_mode(False))
        for weight in weights:
            weight.data = weight.data.clone()

    def assign(self, weight: Tensor, values: Array) -> None:
        with torch.inference_mode(False):
            weight.data = self.tensor(values, self.dtype_of(weight), weight.data)

    def replace_noise(self, source: NoiseSource, undo: Undo) -> None:
        undo.enter_context(_Replacing(source))

    def save(self, model: nn.Module, path: Path) -> None:
        torch.save(model.state_dict(), path)

    def load(self, model: nn.Module, path: Path) -> None:
        model.load_state_dict(torch.load(path, weights_only=True), strict=False)

    def is_container(self, module: nn.Module) -> bool:
        return type(module) is nn.Module and "forward" not in vars(module)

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


# An ATen operator -> the noise that it needs, and its result from that noise and its arguments. Every
# dropout comes down to one of these.
_DRAWS: dict[str, tuple[NoiseKind, Callable[[Tensor, Mapping[str, Any]], Any]]] = {
    **dict.fromkeys(("rand", "rand_like"), ("uniform", lambda u, given: u)),
    **dict.fromkeys(("randn", "randn_like"), ("normal", lambda z, given: z)),
    "uniform": ("uniform", lambda u, given: given["from"] + (given["to"] - given["from"]) * u),
    "normal": ("normal", lambda z, given: given["mean"] + given["std"] * z),
    "bernoulli": ("uniform", lambda u, given: u < given.get("p", given["self"])),
    "exponential": ("uniform", lambda u, given: -torch.log1p(-u) / given["lambd"]),
    "native_dropout": ("uniform", lambda u, given: u < 1 - given["p"]),
}


class _Replacing(TorchDispatchMode):
    """A mode that overwrites each random operator's result. The operator runs, and checks its arguments."""

    supports_higher_order_operators = True

    def __init__(self, source: NoiseSource):
        super().__init__()  # type: ignore[no-untyped-call]
        self._source = source

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first call imports Dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.partition(".")[0].rstrip("_")
        if name not in _DRAWS or operator.namespace != "aten":
            return result
        declared = operator._schema.arguments
        given = {one.name: one.default_value for one in declared}
        given |= {**dict(zip(given, args, strict=False)), **(kwargs or {})}
        drawn = result[1] if name == "native_dropout" else result
        if drawn.is_complex() or drawn.is_meta or given.get("train") is False:
            return result
        # A checkpoint restores the generator before it runs a call again, and so gets this number again.
        ticket = int(torch.randint(2**62, (), device="cpu"))
        kind, scaled = _DRAWS[name]
        if (values := self._source(kind, tuple(drawn.shape), ticket)) is not None:
            dtype = torch.float64 if drawn.dtype == torch.float64 else torch.float32
            drawn.copy_(scaled(torch.tensor(values, dtype=dtype, device=drawn.device), given))
            if name == "native_dropout" and given["p"] < 1:
                result[0].copy_(given["input"] * drawn / (1 - given["p"]))
        return result
