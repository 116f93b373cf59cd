"""The adapter through which `gs.fuse` reads torch's Modules, runs them on the side and swaps a forward."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, final

import torch
from torch import Tensor, nn

from gradsmith import adapters
from gradsmith.adapters import checking
from gradsmith.adapters.fusing import Attributes
from gradsmith.adapters.models import Around, wrap
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import private, private_tools
from gradsmith.frameworks.torch.tensors import SCRIPTED, name_of
from gradsmith.frameworks.torch.tools import lifting, models

private_tools.for_fuse()

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_BUILT_IN = frozenset(vars(nn.Module()))
# What a fused module has in its `vars`. The others keep its forward out of pickles, replicas and scripts.
_OURS = ("forward", "__getstate__", "_replicate_for_data_parallel", "__prepare_scriptable__")
_NO_SETTINGS = _BUILT_IN - {"training"} | {"_call_impl", "_compiled_call_impl"}
_PLAIN = (Tensor, nn.Parameter)


@final
class Fuser(models.Interceptor, adapters.Fuser):
    """torch's `Fuser`."""

    lifter = lifting.Lifter()

    def attributes(self, module: nn.Module) -> Attributes:
        own = vars(module)
        hooks = [own[name].values() for name in _HOOKS]
        skipped = _NO_SETTINGS.union(_OURS if isinstance(own.get("__getstate__"), _StateOf) else ())
        return Attributes(
            [key for key in own if key not in skipped],
            [table if isinstance(table, dict) else {} for table in (module._parameters, module._buffers)],
            module._modules if isinstance(module._modules, dict) else {},
            hooks,
            any(hooks) or "_call_impl" in own,
            [kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__],
        )

    def is_plain(self) -> bool:
        return not torch.compiler.is_compiling() and private.is_plain_mode() and not any(_GLOBAL_HOOKS)

    def layout(self, value: Any) -> Hashable | None:
        if type(value) not in _PLAIN or value.layout != torch.strided or value.is_nested or value.is_meta:
            return None
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad

    def mode(self, tensor: Tensor) -> Hashable:
        kind = tensor.device.type
        return torch.is_grad_enabled(), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)

    def arithmetic(self, tensors: Sequence[Tensor]) -> Hashable:
        narrow = (one.dtype for one in tensors if one.is_floating_point() and one.element_size() < 4)
        return frozenset(narrow), frozenset(one.device.type for one in tensors)

    def size(self, tensor: Tensor) -> int:
        return tensor.numel()

    def version_of(self, tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def needs_gradient(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and torch.is_grad_enabled()

    def stand_in(self, tensor: Tensor, wanted: bool) -> Tensor:
        values = tensor.detach().clone()
        return nn.Parameter(values, wanted) if type(tensor) is nn.Parameter else values.requires_grad_(wanted)

    def scratch(self, value: Any) -> Any:
        return value.clone() if self.layout(value) else value

    def finish(self, result: Tensor) -> "_Finish":
        return _Finish(result.dtype, result.is_contiguous(), result.requires_grad)

    def record_gradients(self, undo: Undo) -> None:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())

    def step_aside(self, undo: Undo) -> None:
        self.keep_generator(undo)
        records = torch.is_grad_enabled()
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad() if records else torch.no_grad())
        # A probe may give NaN.
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        # Checkpointing counts the tensors that are saved under its own hooks.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))

    def isolate(self, modules: Sequence[nn.Module], undo: Undo) -> None:
        tensors = [member.tensor for module in modules for member in self.members(module)]
        if not all(map(self.is_ready, tensors)):
            raise GradsmithError("`gs.fuse` got a model with lazy modules.\nCall the model once first.")
        copies = {id(one): self.stand_in(one, one.requires_grad) for one in tensors if self.layout(one)}
        checking.isolate(modules, _BUILT_IN, ("_parameters", "_buffers"), copies, undo)

    def intercept_forward(self, module: nn.Module, around: Around, undo: Undo) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise GradsmithError(
                "`gs.fuse` cannot run a `DistributedDataParallel`, which would then wait for a backward.\n"
                "Fuse the model before you wrap it, or pass its `.module`."
            )
        if not isinstance(module, SCRIPTED):
            wrap(module, "forward", around, undo)

    def gradients(
        self, results: Sequence[Tensor], sources: Sequence[Tensor], dys: Sequence[Tensor], again: bool = False
    ) -> Sequence[Tensor]:
        live = [(result, dy) for result, dy in zip(results, dys, strict=True) if result.requires_grad]
        if not live or not sources:
            return [torch.zeros_like(source) for source in sources]
        roots, given = zip(*live, strict=True)
        return torch.autograd.grad(roots, sources, given, create_graph=again, materialize_grads=True)

    def wait(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            torch.accelerator.synchronize(tensor.device)

    def before_second_derivative(self, results: Sequence[Tensor], action: Callable[[], None]) -> None:
        for result in results:
            if result.requires_grad:
                result.register_hook(partial(_if_recording, action))  # type: ignore[no-untyped-call]

    def set_forward(self, module: nn.Module, forward: Callable[..., Any] | None) -> None:
        for name in _OURS:
            vars(module).pop(name, None)
        if forward is not None:
            vars(module).update(_swapped(module, forward))


class _Finish(NamedTuple):
    dtype: torch.dtype
    is_contiguous: bool
    requires_grad: bool

    @property
    def dtype_name(self) -> str:
        return name_of(self.dtype)

    def __call__(self, result: Tensor) -> Tensor:
        result = result if result.dtype == self.dtype else result.to(self.dtype)
        result = result.contiguous() if self.is_contiguous else result
        return result if self.requires_grad or not result.requires_grad else result.detach()


def _if_recording(action: Callable[[], None], _: Tensor) -> None:
    if torch.is_grad_enabled():
        action()


def _swapped(module: nn.Module, forward: Callable[..., Any]) -> dict[str, Any]:
    return dict(
        zip(_OURS, (forward, _StateOf(module), partial(_replica, module), _refuse_scripting), strict=True)
    )


def _refuse_scripting() -> NoReturn:
    raise GradsmithError(
        "`torch.jit.script` cannot read a module that `gs.fuse` has fused.\n"
        "Call `undo()` on what `gs.fuse` returned first."
    )


def _replica(module: nn.Module) -> nn.Module:
    """An unfused replica for `DataParallel`. With our forward, it would go on reading the original."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)  # type: ignore[no-untyped-call]
    for name in _OURS:
        del vars(replica)[name]
    return replica


class _StateOf(NamedTuple):
    """The `__getstate__` of a fused module."""

    module: nn.Module

    def __call__(self) -> Any:
        state = type(self.module).__getstate__(self.module)  # type: ignore[no-untyped-call]
        if not isinstance(state, dict):
            return state
        plain = _State({key: value for key, value in state.items() if key not in _OURS})
        plain.module = self.module
        return plain


class _State(dict[str, Any]):
    """A module's state without our forward. It pickles as a dict, and a deep copy of it is fused again."""

    module: nn.Module

    def __reduce__(self) -> tuple[Any, ...]:
        # `OrderedDict` is among the few classes that `torch.load` trusts.
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        state = copy.deepcopy(dict(self), memo)
        if (twin := memo.get(id(self.module))) is not None:
            state.update(_swapped(twin, copy.deepcopy(vars(self.module)["forward"], memo)))
        return state
