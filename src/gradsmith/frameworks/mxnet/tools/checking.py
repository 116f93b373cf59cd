"""`gs.check` on MXNet blocks, Functions and callables."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from gradsmith.adapters import checking
from gradsmith.adapters.checking import Array, Entry, Forward, Function, Held, Opened, Seen, Upstream

_OWN_ATTRIBUTES = frozenset(vars(gluon.HybridBlock(prefix="")))


class Adapter(checking.Adapter):
    dtypes = ("float32", "float64", "float16")
    symptoms: ClassVar[Mapping[str, str]] = {
        "readonly NDArray": "mutates-grad",
    }
    always_seeds = False

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, mx.nd.NDArray)

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor.asnumpy())

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        make = mx.np.array if isinstance(like, mx.np.ndarray) or mx.is_np_array() else mx.nd.array
        return make(np.array(array, dtype), ctx=None if like is None else like.ctx, dtype=dtype)

    def requires_grad(self, tensor: Any) -> bool:
        return tensor.grad is not None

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

    def layers(self, value: object) -> list[Any]:
        if not isinstance(value, gluon.Block):
            return []
        return [value, *(layer for child in value._children.values() for layer in self.layers(child))]

    def state(self, layer: Any) -> list[Held]:
        return [
            Held(name, parameter.list_data()[0], parameter.grad_req != "null")
            for name, parameter in layer._collect_params_with_prefix().items()
            if parameter._data is not None
        ]

    @contextmanager
    def holding(self, layers: Sequence[Any], stand_ins: Mapping[int, Any]) -> Iterator[None]:
        kept = {one: one._data for layer in layers for one in layer._reg_params.values() if one._data}
        try:
            with checking.borrowed(layers, _OWN_ATTRIBUTES.union(*(one._reg_params for one in layers)), {}):
                for layer in layers:
                    # A hybridized block would trace its graph again for every call.
                    layer._active = False
                for parameter, data in kept.items():
                    parameter._data = [stand_ins.get(id(old), old) for old in data]
                yield
        finally:
            for parameter, data in kept.items():
                parameter._data = data

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def run(
        self,
        forward: Forward,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        upstream: Upstream | None,
        seen: Seen,
    ) -> Sequence[Any]:
        for position in wanted:
            tensors[position].attach_grad()
        failures: list[Exception] = []
        with _audited(seen, failures), autograd.record():
            results = forward(tensors)
        if upstream is None:
            return []
        pairs = [pair for pair in zip(results, upstream(results), strict=True) if pair[1] is not None]
        try:
            autograd.backward([result for result, _ in pairs], [dy for _, dy in pairs])
        except mx.MXNetError as error:
            if "not in a computational graph" not in str(error):
                raise
            return [None] * len(wanted)
        mx.nd.waitall()
        if failures:
            raise failures[0]
        return [tensors[position].grad for position in wanted]

    def entry(self, frame: FrameType) -> Entry | None:
        if frame.f_code.co_name != "forward" or not (arguments := checking.arguments_of(frame)):
            return None
        function, *args = arguments
        if not isinstance(function, autograd.Function):
            return None
        # Calling a Function pauses the recording.
        return Entry(function, tuple(args), fault="bypassed-rule" if autograd.is_recording() else None)

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        return checking.methods_named_backward(layers)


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


@contextmanager
def _audited(seen: Seen, failures: list[Exception]) -> Iterator[None]:
    """Functions are made inside the subject, so their class is the only place to meet them."""
    original = autograd.Function.__call__

    def call(function: Any, *inputs: Any) -> Any:
        function.backward = functools.partial(_audited_rule, function.backward, inputs, seen, failures)
        return original(function, *inputs)

    autograd.Function.__call__ = call
    try:
        yield
    finally:
        autograd.Function.__call__ = original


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
