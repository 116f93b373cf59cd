"""The adapter through which `gs.check` runs MXNet blocks, Functions and callables."""

import copy
import functools
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, final

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from gradsmith import adapters
from gradsmith.adapters import checking
from gradsmith.adapters.checking import Job, Opened, RuleCall, Seen, StandIns
from gradsmith.adapters.models import Member
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.mxnet.tools import models

_BUILT_IN = frozenset(vars(gluon.HybridBlock(prefix="")))
_TABLES = ("_reg_params", "_children")


@final
class Checker(models.Interceptor, adapters.Checker):
    """MXNet's `Checker`, which audits rules by wrapping each Function's `backward`."""

    dtypes = ("float32", "float64", "float16")
    symptoms: ClassVar[Mapping[str, str]] = {"readonly NDArray": "mutates-grad"}
    always_seeds = False

    def requires_grad(self, tensor: Any) -> bool:
        return tensor.grad is not None

    def has_rule(self, value: object) -> bool:
        return isinstance(value, type) and issubclass(value, autograd.Function)

    def open(self, subject: Any) -> Opened:
        if isinstance(subject, type) and issubclass(subject, autograd.Function | gluon.Block):
            subject = checking.instance_of(subject)
        if isinstance(subject, autograd.Function):
            return Opened(functools.partial(_call_a_copy, subject), subject.forward, subject.backward)
        if not isinstance(subject, gluon.Block):
            return Opened(subject, subject)
        if any(parameter._data is None for parameter in subject.collect_params().values()):
            # The first call would initialise the user's own block.
            subject = copy.deepcopy(subject)
            subject.initialize(_Seeded())
        if type(subject).forward is gluon.HybridBlock.forward:
            signature = checking.without(subject.hybrid_forward, 1, subject._reg_params)
            return Opened(subject, subject.hybrid_forward, signature=signature)
        return Opened(subject, subject.forward)

    def data_of(self, member: Member, label: str) -> Any:
        return member.tensor.list_data()[0] if self.is_ready(member.tensor) else None

    def substitute(self, layers: Sequence[Any], stand_ins: StandIns, undo: Undo) -> None:
        checking.isolate(layers, _BUILT_IN.union(*(layer._reg_params for layer in layers)), _TABLES, {}, undo)
        for layer in layers:
            # A hybridized block would trace its graph again for every call.
            layer._active = False
            for one in filter(self.is_ready, layer._reg_params.values()):
                undo.override(vars(one), "_data", [stand_ins.get(id(old), old) for old in one._data])

    def run(self, job: Job) -> Sequence[Any]:
        for position in job.wanted:
            job.tensors[position].attach_grad()
        failures: list[Exception] = []
        with Undo() as undo:
            _audit(job.seen, failures, undo)
            undo.enter_context(autograd.record() if job.records else autograd.pause())
            results = job.forward(job.tensors)
        if not job.has_backward:
            return []
        pairs = job.roots(results)
        try:
            autograd.backward([result for result, _ in pairs], [dy for _, dy in pairs])
        except mx.MXNetError as error:
            if "not in a computational graph" not in str(error):
                raise
            return [None] * len(job.wanted)
        mx.nd.waitall()
        if failures:
            raise failures[0]
        return [job.tensors[position].grad for position in job.wanted]

    def gradient(self, job: Job) -> Any:
        raise NotImplementedError("MXNet cannot differentiate the backward of a Function")

    def rule_call(self, frame: FrameType) -> RuleCall | None:
        if frame.f_code.co_name != "forward" or not (arguments := checking.arguments_of(frame)):
            return None
        function, *args = arguments
        if not isinstance(function, autograd.Function | gluon.Block):
            # As in `Rule.forward(None, x)`.
            function = checking.subclass_with(frame.f_code, autograd.Function, "forward")
        if function is None or isinstance(function, gluon.Block):
            return None
        # Calling a Function pauses the recording.
        return RuleCall(function, tuple(args), fault="bypassed-rule" if autograd.is_recording() else None)


class _Seeded(mx.init.Initializer):  # type: ignore[misc]
    """Weights that are the same each time, and take nothing from MXNet's generator."""

    def _init_weight(self, name: str, weight: Any) -> None:
        weight[:] = np.random.default_rng(0).uniform(-0.5, 0.5, weight.shape)


def _call_a_copy(function: Any, /, *inputs: Any) -> Any:
    """An instance can be called only once."""
    fresh = copy.copy(function)
    fresh._used = False
    vars(fresh).pop("backward", None)
    return fresh(*inputs)


def _audit(seen: Seen, failures: list[Exception], undo: Undo) -> None:
    """Functions are made inside the subject, so their class is the only place to meet them."""
    original = autograd.Function.__call__

    def call(function: Any, *inputs: Any) -> Any:
        function.backward = functools.partial(_audited_rule, function.backward, inputs, seen, failures)
        return original(function, *inputs)

    undo.callback(setattr, autograd.Function, "__call__", original)
    autograd.Function.__call__ = call


def _audited_rule(rule: Any, inputs: Sequence[Any], seen: Seen, failures: list[Exception], *dys: Any) -> Any:
    """MXNet 1.9 runs a rule on another thread, and turns its exception into a message without the cause."""
    seen.rules.append(rule)
    try:
        before = [dy.asnumpy() for dy in dys]
        gradients = rule(*dys)
        for array, dy in zip(before, dys, strict=True):
            seen.compare("dy", array, dy.asnumpy(), rule)
        listed = gradients if isinstance(gradients, tuple | list) else [gradients]
        if len(listed) != len(inputs):
            raise checking.WrongCount(len(listed), len(inputs))
        for gradient, given in zip(listed, inputs, strict=True):
            if not isinstance(gradient, mx.nd.NDArray):
                raise TypeError(f"a Function must return NDArrays, and returns {type(gradient).__name__}")
            seen.returned(rule, gradient.shape, given.shape)
            given.zeros_like()[:] = gradient
        return gradients
    except Exception as error:
        failures.append(error)
        return [given.zeros_like() for given in inputs]
