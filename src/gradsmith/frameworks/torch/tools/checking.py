"""The adapter through which `gs.check` and `gs.lift` run torch Functions, Modules and callables."""

import functools
import inspect
import itertools
import operator
from collections.abc import Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any, ClassVar, final

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.library import CustomOpDef  # type: ignore[attr-defined]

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
# None in torch 2.16, whose `apply` is in C and has no frame.
_APPLY = getattr(Function.apply, "__code__", None)
_LEGACY = (
    "Make `forward` and `backward` static methods that take `ctx` first, move the arguments of `__init__` to "
    "`forward` with a None for each in backward's result, and call `{name}.apply(...)`."
)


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

    def has_rule(self, value: object) -> bool:
        if isinstance(value, CustomOpDef):
            return value._backward_fn is not None
        return isinstance(value, type) and issubclass(value, Function)

    def laid_out(self, tensor: Tensor, like: Tensor) -> Tensor:
        if like.shape != tensor.shape or like.is_contiguous():
            return tensor
        spread = _restrided(tensor, like.stride())
        # An expanded tensor can hold only values that repeat.
        return spread if spread.allclose(tensor, 0, 0, equal_nan=True) else tensor

    def scattered(self, tensor: Tensor) -> Tensor:
        # Its axes in reverse order, and gaps, which even a vector can have.
        strides = itertools.accumulate(tensor.shape, operator.mul, initial=2)
        return _restrided(tensor, list(strides)[:-1])

    def open(self, subject: Any) -> Opened:
        if function := _function_of(subject):
            signature = checking.without(function.forward, _takes_ctx(function))
            call = functools.partial(_apply, function, signature)
            return Opened(call, function.forward, checking_graph.rule_of(function), signature)
        if isinstance(subject, CustomOpDef):
            return Opened(subject, subject._init_fn, subject._backward_fn)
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
        checking.isolate(layers, _BUILT_IN, ("_parameters", "_buffers", "_modules"), stand_ins, undo)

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
        with torch.set_grad_enabled(job.records):
            results = job.forward([_inner(one) if one.requires_grad else one for one in job.tensors])
        live = [position for position, result in enumerate(results) if result.requires_grad]
        if live:
            job.seen.constant += set(range(len(results))).difference(live)
        if not job.has_backward or not live:
            return [None] * len(leaves)
        dys = job.upstream(results)
        with Undo() as undo:
            checking_graph.audit(results, job.seen, undo)
            return _gradients([results[i] for i in live], leaves, [dys[i] for i in live], undo)

    def gradient(self, job: Job) -> Tensor:
        results = job.forward([_inner(tensor) for tensor in job.tensors])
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
        code = frame.f_code
        if code in (Function.__init__.__code__, Function.__call__.__code__):
            return _rule_call(type(frame.f_locals["self"]), fault="missing-apply")
        if code in (_APPLY, CustomOpDef.__call__.__code__):
            op, *args = checking.arguments_of(frame)
            return _rule_call(op, tuple(args), frame.f_locals["kwargs"]) if self.has_rule(op) else None
        if code.co_name == "forward" and frame.f_globals.get("__name__") == checking_graph.OPERATORS:
            return _operator_call(frame.f_locals)
        if _APPLY is None and code.co_name == "forward" and not torch.is_grad_enabled():
            given, function = checking.arguments_of(frame), checking.subclass_with(code, Function, "forward")
            if function is not None:
                # `ctx` knows the class that was applied, which may only have inherited this method.
                function = getattr(given[0], "_forward_cls", function) if _takes_ctx(function) else function
                return (
                    _rule_call(function, given[_takes_ctx(function) :]) if self.has_rule(function) else None
                )
        # `apply` switches grad mode off, so this is a direct call.
        if code.co_name == "forward" and torch.is_grad_enabled():
            given = checking.arguments_of(frame)
            is_layer = bool(given) and isinstance(given[0], nn.Module) and code.co_varnames[0] == "self"
            if not is_layer and any(isinstance(one, Tensor) and one.requires_grad for one in given):
                function = checking.subclass_with(code, Function, "forward")
                return function and _rule_call(function, given[_takes_ctx(function) :], fault="bypassed-rule")
        return None

    def transforms(self) -> Mapping[str, Transform]:
        return {
            "in backward, after a forward under `torch.autocast`": _after_autocast,
            "if its result, which is a view, is modified in place, as by `relu_`": _modified,
            "under `torch.vmap`": _vmapped,
            "under `torch.compile(fullgraph=True)`": _compiled,
        }


def _rule_call(
    op: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] = {}, fault: str | None = None
) -> RuleCall | None:
    # torch's own, such as a checkpoint, are not written by hand. Nor are ours.
    if isinstance(op, type) and op.__module__.startswith(("gradsmith.", "torch.")):
        return None
    is_legacy = inspect.isfunction(inspect.getattr_static(op, "forward", None))
    return RuleCall(op, args, kwargs, fault, _LEGACY.format(name=op.__name__) if is_legacy else None)


def _operator_call(values: Mapping[str, Any]) -> RuleCall | None:
    """The call of an operator of `torch.ops`, from the variables of the forward that torch makes for it."""
    rule = getattr(values.get("info"), "_backward_fn", None)
    if rule is None or str(getattr(rule, "__module__", "")).startswith(("gradsmith.", "torch.")):
        return None
    *args, metadata = values["args"]
    op = values["info"] if isinstance(values["info"], CustomOpDef) else values["op"]
    return RuleCall(op, tuple(args), metadata.keyword_only_args)


def _gradients(
    results: Sequence[Tensor], leaves: Sequence[Tensor], dys: Sequence[Tensor], undo: Undo
) -> list[Tensor | None]:
    """The gradients that training would give, also where a rule runs a backward pass of its own.

    Checkpoints and reversible blocks do that, and so leave their parameters' gradients in `.grad`.
    """
    try:
        found = torch.autograd.grad(results, leaves, dys, allow_unused=True, retain_graph=True)
    except RuntimeError as error:
        # Some refuse `grad`. It is tried first since `backward` also reaches tensors that are not ours.
        if ".grad()" not in str(error):
            raise
        reached = [node.variable for node in checking_graph.nodes_of(results) if hasattr(node, "variable")]
        for tensor in (*leaves, *reached):
            undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        torch.autograd.backward(results, dys)
        return [leaf.grad for leaf in leaves]
    return [
        one if leaf.grad is None else leaf.grad if one is None else one + leaf.grad
        for one, leaf in zip(found, leaves, strict=True)
    ]


def _restrided(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if not tensor.numel():
        return tensor
    size = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    places = torch.arange(size).as_strided(tensor.shape, strides)
    memory = tensor.new_zeros(size).index_put_((places.flatten(),), tensor.detach().flatten())
    return memory.as_strided(tensor.shape, strides).detach()


def _inner(tensor: Tensor) -> Tensor:
    """A copy with the same strides that is no leaf. A parameter stays itself."""
    if type(tensor) is not Tensor:
        return tensor
    copy = tensor.clone()
    if copy.stride() != tensor.stride():
        copy.data = _restrided(tensor, tensor.stride())
    return copy


def _function_of(subject: Any) -> type[Function] | None:
    """The Function that `subject` is, is an instance of, or is the `apply` of."""
    is_method = inspect.ismethod(subject) or inspect.isbuiltin(subject)
    owner = subject.__self__ if is_method and subject.__name__ == "apply" else subject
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


def _inputs(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [_inner(one.requires_grad_(needs)) for one, needs in zip(tensors, wanted, strict=True)]


def _after_autocast(call: Forward, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> object:
    if not any(wanted):
        return None
    with torch.autocast(tensors[0].device.type):
        results = [one for one in call(_inputs(tensors, wanted)) if one.requires_grad]
    sources = [one for one in tensors if one.requires_grad]
    upstream = [torch.ones_like(one) for one in results]
    return results and torch.autograd.grad(results, sources, upstream, allow_unused=True)


def _modified(call: Forward, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> object:
    views = (one for one in call(_inputs(tensors, wanted)) if one._is_view())
    return [one.mul_(1) for one in views if checking_graph.is_custom(one.grad_fn)]


def _vmapped(call: Forward, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> object:
    batches = [torch.stack([tensor, tensor]) for tensor in tensors]
    return torch.vmap(call, randomness="different")(batches)


def _compiled(call: Forward, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> object:
    def whole(*tensors: Tensor) -> object:
        return call(tensors)

    # Compiled code is kept with its code object, so a new one shares no cache or limit with anything else.
    fresh = FunctionType(whole.__code__.replace(), globals(), closure=whole.__closure__)
    return torch.compile(fresh, backend="eager", fullgraph=True, dynamic=False)(*_inputs(tensors, wanted))
