"""`gs.check` on MindSpore Cells and callables, in PyNative mode."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore._c_expression import MSContext, ms_ctx_param

from gradsmith.adapters import checking
from gradsmith.adapters.checking import Array, Entry, Forward, Function, Held, Opened, Seen, Upstream
from gradsmith.frameworks.mindspore.tensors import name_of
from gradsmith.frameworks.mindspore.tools import models

_OWN_ATTRIBUTES = frozenset(vars(nn.Cell()))


class Adapter(checking.Adapter):
    # On the CPU, bfloat16 has only add, multiply and cast.
    dtypes = ("float32", "float64", "float16")
    always_seeds = False
    _layers: Sequence[Any] = ()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, ms.Tensor)

    def dtype(self, tensor: Any) -> str:
        return name_of(tensor.dtype)

    def array(self, tensor: Any) -> Array:
        return np.array((tensor.float() if tensor.dtype == ms.bfloat16 else tensor).asnumpy())

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        if dtype == "bfloat16":
            tensor = ms.Tensor(np.array(array, np.float32)).astype(ms.bfloat16)
        else:
            tensor = ms.Tensor(np.array(array, dtype))
        if isinstance(like, ms.Parameter):
            return ms.Parameter(tensor, name=f"{like.name}-{id(like)}", requires_grad=like.requires_grad)
        return tensor

    def open(self, subject: Any) -> Opened:
        if isinstance(subject, type) and issubclass(subject, nn.Cell):
            subject = checking.instance_of(subject)
        if isinstance(subject, nn.Cell):
            return Opened(subject, subject.construct, getattr(subject, "bprop", None))
        return Opened(subject, subject)

    def layers(self, value: object) -> list[Any]:
        return [cell for _, cell in value.cells_and_names()] if isinstance(value, nn.Cell) else []

    def state(self, layer: Any) -> list[Held]:
        return [
            *(Held(name, one, one.requires_grad) for name, one in layer.parameters_and_names()),
            *(Held(name, one, False) for name, one in layer.named_buffers()),
        ]

    @contextmanager
    def holding(self, layers: Sequence[Any], stand_ins: Mapping[int, Any]) -> Iterator[None]:
        self._layers = layers
        with checking.borrowed(layers, _OWN_ATTRIBUTES, stand_ins):
            for layer in layers:
                attributes = vars(layer)
                for kind in ("_params", "_buffers"):
                    held = attributes[kind]
                    attributes[kind] = type(held)(
                        (key, stand_ins.get(id(old), old)) for key, old in held.items()
                    )
            yield

    @contextmanager
    def session(self) -> Iterator[None]:
        mode, generator = ms.get_context("mode"), ms.get_rng_state()
        if mode != ms.PYNATIVE_MODE:
            ms.set_context(mode=ms.PYNATIVE_MODE)
        try:
            with _blocking():
                yield
        finally:
            ms.set_rng_state(generator)
            if mode != ms.PYNATIVE_MODE:
                ms.set_context(mode=mode)

    def seed(self, seed: int) -> None:
        ms.manual_seed(seed)

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Any]:
        if upstream is None:
            forward(tensors)
            return []
        weights = [i for i in wanted if isinstance(tensors[i], ms.Parameter) and tensors[i].requires_grad]
        inputs = [i for i in wanted if i not in weights]

        def loss(*chosen: Any) -> Any:
            # MindSpore wants dy before it runs forward. A weighted sum hands over the same dy, afterwards.
            given = dict(zip(inputs, chosen, strict=True))
            results = forward([given.get(position, tensor) for position, tensor in enumerate(tensors)])
            pairs = zip(results, upstream(results), strict=True)
            return tuple(result * dy for result, dy in pairs if dy is not None)

        differentiate = ops.GradOperation(get_all=True, get_by_list=True)
        with models.recovering(), _audited(self, self._layers, seen):
            of_inputs, of_weights = differentiate(loss, ms.ParameterTuple([tensors[i] for i in weights]))(
                *(tensors[i] for i in inputs)
            )
        found = {**dict(zip(inputs, of_inputs, strict=False)), **dict(zip(weights, of_weights, strict=False))}
        return [found[position] for position in wanted]

    def gradient(self, forward: Forward, tensors: Sequence[Any], position: int, upstream: Upstream) -> Any:
        return self.run(forward, tensors, [position], upstream, Seen())[0]

    def declares_overwrite(self, opened: Opened, tensor: Any, results: Sequence[Any]) -> bool:
        return opened.rule is None and any(tensor is result for result in results)

    def entry(self, frame: FrameType) -> Entry | None:
        if frame.f_code.co_name != "construct" or not (arguments := checking.arguments_of(frame)):
            return None
        cell, *args = arguments
        if not isinstance(cell, nn.Cell) or not hasattr(cell, "bprop"):
            return None
        return Entry(cell, tuple(args), fault=None if _is_under_a_rule(frame) else "bypassed-rule")

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        return checking.methods_named_backward(cell for cell in layers if not hasattr(cell, "bprop"))


@contextmanager
def _blocking() -> Iterator[None]:
    """When a queued kernel raises, MindSpore 2.10 runs the next on the missing result, and may crash.

    BatchNorm's second derivative is one that raises. `runtime.launch_blocking` could not be undone.
    """
    context, setting = MSContext.get_instance(), ms_ctx_param.pynative_synchronize
    before = context.get_param(setting)
    context.set_param(setting, True)
    try:
        yield
    finally:
        context.set_param(setting, before)


def _is_under_a_rule(frame: FrameType | None) -> bool:
    """Whether this call, or one around it, came through `Cell.__call__` of a Cell that has a bprop."""
    while frame is not None:
        if frame.f_code is nn.Cell.__call__.__code__ and hasattr(frame.f_locals["self"], "bprop"):
            return True
        frame = frame.f_back
    return False


@contextmanager
def _audited(adapter: Adapter, layers: Sequence[Any], seen: Seen) -> Iterator[None]:
    cells = {cell: vars(cell).get("bprop") for cell in layers if hasattr(cell, "bprop")}
    for cell in cells:
        vars(cell)["bprop"] = _audited_rule(adapter, cell.bprop, seen)
    try:
        yield
    finally:
        for cell, own in cells.items():
            del vars(cell)["bprop"]
            if own is not None:
                vars(cell)["bprop"] = own


def _audited_rule(adapter: Adapter, rule: Function, seen: Seen) -> Function:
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
