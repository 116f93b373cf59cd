"""Every private API of torch that ops and layers use. The tools' are in `private_tools.py`.

Any release may remove or change one, so each is tried out on import. `MISSING` names those that fail, and if
there are any, every call takes the portable path.
"""

import operator
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.autograd.forward_ad

from gradsmith.errors import GradsmithError

# The newest release that `make test-torch-range` has passed on.
NEWEST_TESTED = (2, 16)
MISSING: list[str] = []


def working(path: str, trial: Callable[[Any], object]) -> bool:
    """Whether `torch.<path>` exists, and `trial` of it is true."""
    verdicts = []

    def attempt() -> None:
        with suppress(Exception):  # A changed API may fail in any way.
            verdicts.append(bool(trial(operator.attrgetter(path)(torch))))

    # The caller may be inside a transform or a tracer. Those belong to a thread, and a new one has none.
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    return any(verdicts)


def unsupported(user: str, path: str) -> GradsmithError:
    """The error for what cannot do without a private API."""
    return GradsmithError(
        f"{user} needs `torch.{path}`, which is missing or has changed in torch {torch.__version__}.\n"
        f"Update gradsmith, or use torch {'.'.join(map(str, NEWEST_TESTED))} or an earlier release."
    )


def _find(path: str, trial: Callable[[Any], object] = lambda api: True) -> Any:
    if working(path, trial):
        return operator.attrgetter(path)(torch)
    MISSING.append(f"torch.{path}")
    return None


def _sample(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float32)


def _in_transform(function: Callable[[], Any]) -> Any:
    results = []
    torch.func.functionalize(lambda: results.append(function()))()
    return results[0]


def _allocates(empty: Any) -> bool:
    tensor = empty((2, 3), (1, 2), torch.float64)
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset()
    return bool(layout == ((2, 3), (1, 2), torch.float64, 0) and tensor.untyped_storage().nbytes() >= 48)


def _tells_tensors_apart(guards: Any) -> bool:
    """Whether the guard refuses each tensor that a kernel would read as the wrong thing."""
    check = guards(_sample(2, 2), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    square = _sample(2, 2)
    others = square.t(), square.double(), _sample(3, 2), _sample(2, 2).requires_grad_()
    return check(square) and not any(map(check, others)) and not _in_transform(lambda: check(square))


def _shows_transforms(included_keys: Any) -> bool:
    usual, in_transform = included_keys().raw_repr(), _in_transform(lambda: included_keys().raw_repr())
    return not usual & _UNUSUAL_KEYS and bool(in_transform & _UNUSUAL_KEYS)


def _lists_transforms(stack: Any) -> bool:
    return not stack() and [one.key() for one in _in_transform(stack)] == [_functionalize]


_usual_keys = [_find("_C.DispatchKey.BackendSelect"), _find("_C.DispatchKey.ADInplaceOrView")]
_key_set = _find("_C.DispatchKeySet", lambda kind: all(kind(key).raw_repr() > 0 for key in _usual_keys))
_UNUSUAL_KEYS = 0 if MISSING else ~(_key_set(_usual_keys[0]).raw_repr() | _key_set(_usual_keys[1]).raw_repr())
_included_keys = _find("_C._dispatch_tls_local_include_set", _shows_transforms)
_find("_C._FunctionBase", lambda base: issubclass(torch.autograd.Function, base))
_find("autograd.forward_ad._current_level", lambda level: type(level) is int)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda length: length() == 0)
_is_transforming = _find("_C._are_functorch_transforms_active", lambda ask: _in_transform(ask) and not ask())
_is_tracing = _find("_C._is_tracing", lambda ask: ask() is False)
_functionalize = _find("_C._functorch.TransformType.Functionalize")
_transforms = _find("_C._functorch.get_interpreter_stack", _lists_transforms)
_compilation = _find("_guards.TracingContext.try_get", lambda get: get() is None)
_tensor_guards = _find("_C._dynamo.guards.TensorGuards", _tells_tensors_apart)
_add_batch = _find("_add_batch_dim", lambda add: add(_sample(2, 3), 0, 1).shape == (3,))
_remove_batch = _find("_remove_batch_dim", lambda remove: remove(_sample(3), 1, 2, 0).shape == (2, 3))
_is_legacy_batched = _find(
    "_C._functorch.is_legacy_batchedtensor",
    lambda is_batched: not is_batched(_sample()) and is_batched(_add_batch(_sample(2), 0, 1)),
)
_forward_ad: Any = torch.autograd.forward_ad

# (shape, strides, dtype) -> an uninitialised CPU tensor, in half the time of `torch.empty_strided`.
empty_on_cpu: Callable[..., torch.Tensor] = _find("_C._dynamo.guards._empty_strided_cpu", _allocates)


def is_plain_mode() -> bool:
    """Whether nothing is watching or transforming torch's operators.

    Transforms, dispatch modes, functionalisation and every tracer each switch on a dispatch key. Allowing
    only the usual two also shuts out whatever torch adds next.
    """
    return not MISSING and not _included_keys().raw_repr() & _UNUSUAL_KEYS and _forward_ad._current_level < 0


def seems_plain_mode() -> bool:
    """`is_plain_mode` at a fifth of the cost, if a `tensor_guard` that was made in plain mode passes too."""
    return not (
        MISSING or _dispatch_modes() or _is_transforming() or _is_tracing() or _forward_ad._current_level >= 0
    )


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in one call, whether other tensors have the same type, dispatch keys and layout as these.

    The keys include those that the thread has switched on, other than a dispatch mode's.
    """
    check: Callable[..., bool] = _tensor_guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def is_functionalizing() -> bool:
    """Whether `functionalize` is active. If we cannot tell, torch itself refuses our Function there."""
    return _transforms is not None and any(one.key() == _functionalize for one in _transforms() or ())


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing through an op, as it does after Dynamo is done."""
    return _compilation is not None and _compilation() is not None


def is_recording_operators() -> bool:
    """Whether `make_fx` is at work, and not for `torch.compile`, which records our backward too."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if module is None or module.get_proxy_mode() is None:
        return False
    return _compilation is None or _compilation() is None or torch.compiler.is_exporting()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without torch's Python wrappers round forward and backward.

    They do nothing that a plain eager call needs. No quick trial can show that for a later release, so
    there they stay.
    """
    if MISSING or tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED:
        return function.apply
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    owner: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = owner.apply
    return apply


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """A gradient from `is_grads_batched=True` or `vectorize=True`, with its hidden batch as axis 0."""
    if _add_batch is None or _remove_batch is None:
        path = "_add_batch_dim" if _add_batch is None else "_remove_batch_dim"
        raise unsupported("A batched gradient with `create_graph=True`", path)
    plain: torch.Tensor = _remove_batch(tensor, 1, 1, 0)
    return plain


def batched(tensor: torch.Tensor) -> torch.Tensor:
    wrapped: torch.Tensor = _add_batch(tensor, 0, 1)
    return wrapped


def is_batched_gradient(tensor: torch.Tensor) -> bool:
    if _is_legacy_batched is not None:
        return bool(_is_legacy_batched(tensor))
    # To guess "no" would silently lose a second derivative.
    try:
        tensor.untyped_storage()
    except RuntimeError as error:
        return "BatchedTensorImpl" in str(error) and torch.func.debug_unwrap(tensor) is tensor
    return False
