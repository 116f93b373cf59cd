"""`gs.check` and `gs.lift` on torch Functions, Modules and callables."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function

from gradsmith.adapters import checking
from gradsmith.adapters.checking import Array, Entry, Forward, Held, Opened, Seen, Transform, Upstream
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch.tensors import name_of
from gradsmith.frameworks.torch.tools import checking_graph

_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))


class Adapter(checking.Adapter):
    symptoms: ClassVar[Mapping[str, str]] = {
        "incorrect number of gradients": "grad-count",
        "Legacy autograd function": "missing-apply",
        "written-to tensor refers to a single memory location": "mutates-grad",
        "modified by an inplace operation": "mutates-input",
    }

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.layout == torch.strided

    def dtype(self, tensor: Tensor) -> str:
        return name_of(tensor.dtype)

    def array(self, tensor: Tensor) -> Array:
        return checking_graph.array_of(tensor)

    def tensor(self, array: Array, dtype: str, like: Tensor | None = None) -> Tensor:
        device = None if like is None else like.device
        tensor = torch.from_numpy(np.array(array, order="C")).to(device, getattr(torch, dtype))
        return nn.Parameter(tensor, requires_grad=False) if isinstance(like, nn.Parameter) else tensor

    def expanded(self, value: float, like: Tensor) -> Tensor:
        return like.new_full((), value).expand(like.shape)

    def requires_grad(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def open(self, subject: Any) -> Opened:
        if function := _function_of(subject):
            signature = checking.without(function.forward, _takes_ctx(function))
            call = functools.partial(_apply, function, signature)
            return Opened(call, function.forward, checking_graph.rule_of(function), signature)
        if isinstance(subject, type) and issubclass(subject, nn.Module):
            subject = checking.instance_of(subject)
        if isinstance(subject, nn.Module):
            return Opened(subject, subject.forward)
        return Opened(subject, subject)

    def layers(self, value: object) -> list[Any]:
        return list(value.modules()) if isinstance(value, nn.Module) else []

    def state(self, layer: nn.Module) -> list[Held]:
        named = [*layer.named_parameters(), *layer.named_buffers()]
        for name, tensor in named:
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise GradsmithError(
                    f"`{name}` of `{type(layer).__name__}` has no values yet.\n"
                    f"Call the module once, or load its weights, first."
                )
        return [Held(name, tensor, tensor.requires_grad) for name, tensor in named if self.is_tensor(tensor)]

    @contextmanager
    def holding(self, layers: Sequence[Any], stand_ins: Mapping[int, Any]) -> Iterator[None]:
        with checking.borrowed(layers, _OWN_ATTRIBUTES, stand_ins):
            for layer in layers:
                attributes = vars(layer)
                for kind in ("_parameters", "_buffers"):
                    # A scripted module has a view of its tensors, and no dict to swap.
                    if isinstance(held := attributes[kind], dict):
                        attributes[kind] = {name: stand_ins.get(id(old), old) for name, old in held.items()}
            with _scripted_holding(layers, stand_ins):
                yield

    @contextmanager
    def session(self) -> Iterator[None]:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
        with (
            torch.random.fork_rng(devices),
            torch.inference_mode(False),
            torch.enable_grad(),
            _empty_is_nan(),
        ):
            yield

    def seed(self, seed: int) -> None:
        # `torch.manual_seed` would also seed devices that are not in use, and takes 100 times as long.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.manual_seed_all(seed)

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Tensor],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Tensor | None]:
        leaves = [tensors[position].requires_grad_() for position in wanted]
        # Inside a model an input is no leaf, and so may be modified in place.
        results = forward(
            [one.clone() if one.requires_grad and type(one) is Tensor else one for one in tensors]
        )
        live = [position for position, result in enumerate(results) if result.requires_grad]
        if live:
            seen.constant += set(range(len(results))).difference(live)
        if upstream is None or not live:
            return [None] * len(leaves)
        dys = upstream(results)
        with checking_graph.audited(results, seen):
            return torch.autograd.grad(
                [results[i] for i in live], leaves, [dys[i] for i in live], allow_unused=True
            )

    def gradient(
        self, forward: Forward, tensors: Sequence[Tensor], position: int, upstream: Upstream
    ) -> Tensor:
        results = forward([tensor.clone() if type(tensor) is Tensor else tensor for tensor in tensors])
        # `once_differentiable` leaves its mark only if dy requires grad.
        dy = upstream(results)[0].requires_grad_()
        (gradient,) = torch.autograd.grad(results[0], tensors[position], dy, create_graph=True)
        if checking_graph.refuses_backward(gradient):
            raise NotImplementedError
        return gradient

    def declares_overwrite(self, opened: Opened, tensor: Tensor, results: Sequence[Tensor]) -> bool:
        is_returned = any(tensor is result for result in results)
        if not tensor.requires_grad:
            # Such as the running mean that `batch_norm` is given.
            return is_returned or opened.rule is None
        is_recorded = type(tensor.grad_fn).__name__ != "CloneBackward0"
        is_announced = any(getattr(layer, "inplace", False) for layer in self.layers(opened.call))
        return is_recorded and (is_returned or is_announced or checking_graph.is_custom(tensor.grad_fn))

    def entry(self, frame: FrameType) -> Entry | None:
        if frame.f_code is Function.__init__.__code__:
            return Entry(type(frame.f_locals["self"]), fault="missing-apply")
        function = _with_forward(frame.f_code) if frame.f_code.co_name == "forward" else None
        if function is None or function.__module__.startswith("gradsmith."):
            return None
        args = checking.arguments_of(frame)[_takes_ctx(function) :]
        # `apply` switches grad mode off.
        is_direct = torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)
        return Entry(function, args, fault="bypassed-rule" if is_direct else None)

    def idle_rules(self, layers: Sequence[Any]) -> list[checking.Function]:
        return checking.methods_named_backward(layers)

    def transforms(self) -> Mapping[str, Transform]:
        return {"torch.vmap": _vmapped, "torch.compile(fullgraph=True)": _compiled}


def _function_of(subject: Any) -> type[Function] | None:
    """The Function that `subject` is, is an instance of, or is the `apply` of."""
    owner = subject.__self__ if inspect.ismethod(subject) and subject.__name__ == "apply" else subject
    kind = owner if isinstance(owner, type) else type(owner)
    return kind if issubclass(kind, Function) else None


def _takes_ctx(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context


def _apply(function: Any, signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
    """`apply` takes no keywords."""
    if kwargs:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
    return function.apply(*args)


def _with_forward(code: CodeType) -> type[Function] | None:
    pending = Function.__subclasses__()
    while pending:
        function = pending.pop()
        if getattr(inspect.unwrap(function.forward), "__code__", None) is code:
            return function
        pending += function.__subclasses__()
    return None


@contextmanager
def _scripted_holding(layers: Sequence[Any], stand_ins: Mapping[int, Any]) -> Iterator[None]:
    swapped = [
        (held, name, old)
        for layer in layers
        for held in (vars(layer)["_parameters"], vars(layer)["_buffers"])
        if not isinstance(held, dict)
        for name, old in held.items()
    ]
    try:
        for held, name, old in swapped:
            held[name] = stand_ins.get(id(old), old)
        yield
    finally:
        for held, name, old in swapped:
            held[name] = old


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """Deterministic mode fills uninitialised tensors with NaN, so that no report depends on stale memory."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public setter also imports the compiler, and changes its settings.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


def _vmapped(call: Forward, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> object:
    batches = [torch.stack([tensor, tensor]) for tensor in tensors]
    return torch.vmap(call, randomness="different")(batches)


def _compiled(call: Forward, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> object:
    def whole(*tensors: Tensor) -> object:
        return call(tensors)

    # Compiled code is kept with its code object, so a new one shares no cache or limit with anything else.
    fresh = FunctionType(whole.__code__.replace(), globals(), closure=whole.__closure__)
    inputs = [one.requires_grad_(needs).clone() for one, needs in zip(tensors, wanted, strict=True)]
    return torch.compile(fresh, backend="eager", fullgraph=True, dynamic=False)(*inputs)
