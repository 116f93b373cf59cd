"""The adapter through which `gs.check` and `gs.lift` run torch Functions, Modules and callables."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, ClassVar, final

import torch
from torch import Tensor, nn
from torch.autograd import Function

from gradsmith import adapters
from gradsmith.adapters import checking
from gradsmith.adapters.checking import Forward, Job, Opened, RuleCall, StandIns, Transform
from gradsmith.adapters.models import Member
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.torch import private_tools
from gradsmith.frameworks.torch.tools import checking_graph, models

private_tools.for_check()
_BUILT_IN = frozenset(vars(nn.Module()))


@final
class Checker(models.Interceptor, adapters.Checker):
    """torch's `Checker`, which audits rules through the nodes of the autograd graph."""

    symptoms: ClassVar[Mapping[str, str]] = {
        "incorrect number of gradients": "grad-count",
        "Legacy autograd function": "missing-apply",
        "written-to tensor refers to a single memory location": "mutates-grad",
        "modified by an inplace operation": "mutates-input",
    }
    direct_call_fix = "Call `{name}.apply(...)`."

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.layout == torch.strided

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
        return Opened(subject, subject.forward if isinstance(subject, nn.Module) else subject)

    def data_of(self, member: Member, label: str) -> Any:
        if not self.is_ready(member.tensor) or member.tensor.is_meta:
            raise GradsmithError(
                f"{label} has no values yet.\nCall the module once, or load its weights, first."
            )
        return member.tensor if self.is_tensor(member.tensor) else None

    def substitute(self, layers: Sequence[Any], stand_ins: StandIns, undo: Undo) -> None:
        checking.isolate(layers, _BUILT_IN, ("_parameters", "_buffers"), stand_ins, undo)

    def set_modes(self, undo: Undo) -> None:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        # Deterministic mode fills uninitialised tensors with NaN, so that no report depends on stale memory.
        # Its public setter also imports the compiler, and changes its settings.
        setter = torch._C._set_deterministic_algorithms
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(setter, torch.are_deterministic_algorithms_enabled(), warn_only=only_warned)
        setter(True, warn_only=True)

    def run(self, job: Job) -> Sequence[Tensor | None]:
        leaves = [job.tensors[position].requires_grad_() for position in job.wanted]
        # Inside a model an input is no leaf, and so may be modified in place.
        results = job.forward(
            [one.clone() if one.requires_grad and type(one) is Tensor else one for one in job.tensors]
        )
        live = [position for position, result in enumerate(results) if result.requires_grad]
        if live:
            job.seen.constant += set(range(len(results))).difference(live)
        if not job.has_backward or not live:
            return [None] * len(leaves)
        dys = job.upstream(results)
        with Undo() as undo:
            checking_graph.audit(results, job.seen, undo)
            return torch.autograd.grad(
                [results[i] for i in live], leaves, [dys[i] for i in live], allow_unused=True
            )

    def gradient(self, job: Job) -> Tensor:
        results = job.forward(
            [tensor.clone() if type(tensor) is Tensor else tensor for tensor in job.tensors]
        )
        # `once_differentiable` leaves its mark only if dy requires grad.
        dy = job.upstream(results)[0].requires_grad_()
        source = job.tensors[job.wanted[0]]
        gradient: Tensor = torch.autograd.grad(results[0], source, dy, create_graph=True)[0]
        if checking_graph.refuses_backward(gradient):
            raise NotImplementedError
        return gradient

    def declares_overwrite(self, opened: Opened, tensor: Tensor, results: Sequence[Tensor]) -> bool:
        is_returned = any(tensor is result for result in results)
        if not tensor.requires_grad:
            # Such as the running mean that `batch_norm` is given.
            return is_returned or opened.rule is None
        is_recorded = type(tensor.grad_fn).__name__ != "CloneBackward0"
        layers = opened.call.modules() if isinstance(opened.call, nn.Module) else ()
        is_announced = any(getattr(layer, "inplace", False) for layer in layers)
        return is_recorded and (is_returned or is_announced or checking_graph.is_custom(tensor.grad_fn))

    def rule_call(self, frame: FrameType) -> RuleCall | None:
        if frame.f_code is Function.__init__.__code__:
            return RuleCall(type(frame.f_locals["self"]), fault="missing-apply")
        function = _with_forward(frame.f_code) if frame.f_code.co_name == "forward" else None
        if function is None or function.__module__.startswith("gradsmith."):
            return None
        args = checking.arguments_of(frame)[_takes_ctx(function) :]
        # `apply` switches grad mode off.
        is_direct = torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)
        return RuleCall(function, args, fault="bypassed-rule" if is_direct else None)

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
