"""The adapter through which `gs.check` runs MindSpore Cells and callables, in PyNative mode."""

import functools
import inspect
from collections.abc import Sequence
from types import FrameType
from typing import Any, final

import mindspore as ms
from mindspore import nn, ops

from gradsmith import adapters
from gradsmith.adapters import checking
from gradsmith.adapters.checking import Function, Job, Opened, RuleCall, Seen, StandIns
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.mindspore.tools import models

_BUILT_IN = frozenset(vars(nn.Cell()))


@final
class Checker(models.Interceptor, adapters.Checker):
    """MindSpore's `Checker`, which audits rules by wrapping each Cell's `bprop`."""

    # On the CPU, bfloat16 has only add, multiply and cast.
    dtypes = ("float32", "float64", "float16")
    always_seeds = False
    direct_call_fix = "Call an instance of `{name}` itself, as in `op(x)`."
    idle_rule_fix = "Name it `bprop`."

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor._requires_grad)

    def has_rule(self, value: object) -> bool:
        return isinstance(value, type) and issubclass(value, nn.Cell) and hasattr(value, "bprop")

    def open(self, subject: Any) -> Opened:
        if isinstance(subject, type) and issubclass(subject, nn.Cell):
            subject = checking.instance_of(subject)
        if isinstance(subject, nn.Cell):
            return Opened(subject, subject.construct, getattr(subject, "bprop", None))
        return Opened(subject, subject)

    def substitute(self, layers: Sequence[Any], stand_ins: StandIns, undo: Undo) -> None:
        checking.isolate(layers, _BUILT_IN, ("_params", "_buffers", "_cells"), stand_ins, undo)

    def set_modes(self, undo: Undo) -> None:
        if (mode := ms.get_context("mode")) != ms.PYNATIVE_MODE:
            undo.callback(ms.set_context, mode=mode)
            ms.set_context(mode=ms.PYNATIVE_MODE)
        models.run_one_at_a_time(undo)

    def run(self, job: Job) -> Sequence[Any]:
        tensors = job.tensors
        if not job.has_backward:
            job.forward(job.tensors)
            return []
        weights = [i for i in job.wanted if isinstance(tensors[i], ms.Parameter) and tensors[i].requires_grad]
        inputs = [i for i in job.wanted if i not in weights]

        def loss(*chosen: Any) -> Any:
            # MindSpore wants dy before it runs forward. A weighted sum hands over the same dy, afterwards.
            return tuple(result * dy for result, dy in job.roots(job.forward_with(inputs, chosen)))

        differentiate = ops.GradOperation(get_all=True, get_by_list=True)
        with Undo() as undo:
            undo.enter_context(models.recovering())
            for cell in (cell for cell in job.layers if hasattr(cell, "bprop")):
                undo.override(vars(cell), "bprop", _audited_rule(self, cell.bprop, job.seen))
            of_inputs, of_weights = differentiate(loss, ms.ParameterTuple([tensors[i] for i in weights]))(
                *(tensors[i] for i in inputs)
            )
        found = {**dict(zip(inputs, of_inputs, strict=False)), **dict(zip(weights, of_weights, strict=False))}
        return [found[position] for position in job.wanted]

    def declares_overwrite(self, opened: Opened, tensor: Any, results: Sequence[Any]) -> bool:
        return opened.rule is None and any(tensor is result for result in results)

    def rule_call(self, frame: FrameType) -> RuleCall | None:
        if frame.f_code.co_name != "construct" or not (args := checking.arguments_of(frame)):
            return None
        caller = _under_a_rule(frame)
        if isinstance(args[0], nn.Cell):
            cell, args = args[0], args[1:]
        elif caller is not None and getattr(caller.construct, "__code__", None) is frame.f_code:
            cell = caller
        else:
            cell = checking.subclass_with(frame.f_code, nn.Cell, "construct")
        if not hasattr(cell, "bprop"):
            return None
        named = {
            name: frame.f_locals[name]
            for name in inspect.getargs(frame.f_code).args[frame.f_code.co_argcount :]
        }
        return RuleCall(cell, args, named, "bypassed-rule" if caller is None else None)

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        return super().idle_rules([cell for cell in layers if not hasattr(cell, "bprop")])


def _under_a_rule(frame: FrameType | None) -> Any:
    """The nearest Cell with a bprop whose `Cell.__call__` this call has come through, or None."""
    while frame is not None:
        if frame.f_code is nn.Cell.__call__.__code__ and hasattr(frame.f_locals["self"], "bprop"):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _audited_rule(adapter: Checker, rule: Function, seen: Seen) -> Function:
    @functools.wraps(rule)
    def bprop(*args: Any) -> Any:
        seen.rules.append(rule)
        *inputs, out, dout = args
        watched = [*(("dy", one) for one in _listed(dout)), *(("saved", one) for one in (*inputs, out))]
        before = [(what, one, adapter.array(one)) for what, one in watched if adapter.is_tensor(one)]
        gradients = rule(*args)
        for what, tensor, array in before:
            seen.compare(what, array, adapter.array(tensor), rule)
        # PyNative mode ignores extra gradients and sums broadcast ones. Graph mode does neither.
        listed = _listed(gradients[0] if _has_weights(gradients) else gradients)
        if not sum(map(adapter.is_tensor, inputs)) <= len(listed) <= len(inputs):
            raise checking.WrongCount(len(listed), len(inputs))
        for gradient, given in zip(listed, inputs, strict=False):
            if adapter.is_tensor(gradient) and adapter.is_tensor(given):
                seen.returned(rule, gradient.shape, given.shape)
        return gradients

    return bprop


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _has_weights(gradients: Any) -> bool:
    """A Cell with `internal_params` returns its inputs' gradients, and then a dict of its Parameters'."""
    return isinstance(gradients, tuple) and len(gradients) == 2 and isinstance(gradients[1], dict)
