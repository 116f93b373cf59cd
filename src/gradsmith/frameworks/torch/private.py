"""Every private API of torch that ops and layers use. The tools' files have their own.

Most serve to prove that the fast path is safe, and to take it. If one is missing, `MISSING` names it, and
every call takes the general path.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.autograd.forward_ad

MISSING: list[str] = []


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return None


_included_keys = _find("_C._dispatch_tls_local_include_set")
_key_set = _find("_C.DispatchKeySet")
_find("_C.DispatchKeySet.raw_repr")
_usual_keys = [_find("_C.DispatchKey.BackendSelect"), _find("_C.DispatchKey.ADInplaceOrView")]
_find("_C._FunctionBase")
_find("autograd.forward_ad._current_level")
_is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor")
_transforms = _find("_C._functorch.get_interpreter_stack")
_functionalize = _find("_C._functorch.TransformType.Functionalize")
_compilation = _find("_guards.TracingContext.try_get")
_tensor_guards = _find("_C._dynamo.guards.TensorGuards")
_forward_ad: Any = torch.autograd.forward_ad

# (shape, strides, dtype) -> an uninitialised CPU tensor, in half the time of `torch.empty_strided`.
empty_on_cpu: Callable[..., torch.Tensor] = _find("_C._dynamo.guards._empty_strided_cpu")

_UNUSUAL_KEYS = 0 if MISSING else ~(_key_set(_usual_keys[0]) | _key_set(_usual_keys[1])).raw_repr()


def is_plain_mode() -> bool:
    """Whether nothing is watching or transforming torch's operators.

    Transforms, dispatch modes, functionalisation and every tracer each switch on a dispatch key. Allowing
    only the usual two also shuts out whatever torch adds next.
    """
    return not MISSING and not _included_keys().raw_repr() & _UNUSUAL_KEYS and _forward_ad._current_level < 0


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in one call, whether other tensors have the same type, dispatch keys and layout as these."""
    check: Callable[..., bool] = _tensor_guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def never(*tensors: torch.Tensor) -> bool:
    return False


def is_functionalizing() -> bool:
    """Without the means to tell, torch itself refuses the general path there."""
    return _transforms is not None and any(one.key() == _functionalize for one in _transforms() or ())


def is_recording_operators() -> bool:
    """Whether `make_fx` is at work, and not for `torch.compile`, which records our backward too."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if module is None or module.get_proxy_mode() is None:
        return False
    return _compilation is None or _compilation() is None or torch.compiler.is_exporting()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, with no Python wrapper round forward or backward. Their work is not for us."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    owner: Any = function if MISSING else super(torch.autograd.Function, function)
    apply: Callable[..., Any] = owner.apply
    return apply


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """A gradient from `is_grads_batched=True` or `vectorize=True`, with its hidden batch as axis 0."""
    return torch._remove_batch_dim(tensor, 1, 1, 0)


def batched(tensor: torch.Tensor) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, 1)


def is_batched_gradient(tensor: torch.Tensor) -> bool:
    return _is_legacy_batched is not None and bool(_is_legacy_batched(tensor))
