"""The adapter through which `gs.diff` runs a Gluon Block on borrowed weights."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, final

import mxnet as mx
from mxnet.gluon import nn

from gradsmith import adapters
from gradsmith.adapters.models import Array, Roots
from gradsmith.adapters.undo import Undo
from gradsmith.frameworks.mxnet.tensors import classic
from gradsmith.frameworks.mxnet.tools import models
from gradsmith.language.introspection import read_signature


@final
class Replayer(models.Interceptor, adapters.Replayer):
    """MXNet's `Replayer`. There is no `Recorder`, since only constants can be tapped."""

    loader = "model.load_parameters(path)"
    keeps_biased_variance = True

    def borrow(self, blocks: Sequence[Any], weights: Sequence[Any], undo: Undo) -> None:
        """Gives each Parameter arrays of its own. One that had none yet has none afterwards."""
        undo.preserve(weights)
        for weight in filter(self.is_ready, weights):
            weight._init_impl(weight.list_data()[0], weight.list_ctx()[:1])

    def assign(self, weight: Any, values: Array) -> None:
        data = self.beside([weight], values, self.dtype_of(weight))
        weight._shape, weight._deferred_init = data.shape, ()
        # Unlike `set_data`, this takes another shape too, and a Parameter that has not been initialised.
        weight._init_impl(data, weight.list_ctx() if self.is_ready(weight) else [data.ctx])

    def values_of(self, weight: Any) -> Array:
        return self.array(weight.list_data()[0])

    def settings_of(self, block: Any) -> Mapping[str, Any]:
        """Gluon keeps a layer's settings in private attributes, and in the keywords of its operator."""
        found = {name.removeprefix("_"): value for name, value in vars(block).items()}
        found.update(getattr(block, "_kwargs", {}))
        return {**found, "momentum": 1 - found["momentum"]} if isinstance(block, nn.BatchNorm) else found

    def save(self, block: Any, path: Path) -> None:
        block.save_parameters(str(path))

    def load(self, block: Any, path: Path) -> None:
        block.load_parameters(str(path))

    def set_training(self, block: Any, training: bool) -> None:
        """The mode is not a Block's own in MXNet, so the tape sets it."""

    def forward_of(self, block: Any) -> Callable[..., None]:
        """Blocks take no keywords, and Gluon itself passes `F` and the Parameters to `hybrid_forward`."""
        is_hybrid = type(block).forward is nn.HybridBlock.forward
        declared = read_signature(block.hybrid_forward if is_hybrid else type(block).forward).parameters
        own = [one for one in list(declared.values())[1:] if one.name not in block._reg_params]
        parameters = [
            one.replace(kind=one.POSITIONAL_ONLY) if one.kind is one.POSITIONAL_OR_KEYWORD else one
            for one in own
            if one.kind not in (one.KEYWORD_ONLY, one.VAR_KEYWORD)
        ]

        def forward() -> None: ...

        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return forward

    def tape(self, block: Any, training: bool) -> adapters.Tape:
        return _Tape(self, list(block.collect_params().values()), training)

    def beside(self, weights: Sequence[Any], values: Array, dtype: str) -> Any:
        """A new array in the context of these weights."""
        like = next((weight.list_data()[0] for weight in weights if self.is_ready(weight)), None)
        # Outside NumPy's shape semantics, a scalar has one axis.
        return self.tensor(values if mx.is_np_array() else values.reshape(values.shape or 1), dtype, like)


@final
class _Tape(adapters.Tape):
    """MXNet's `Tape`."""

    def __init__(self, adapter: Replayer, weights: Sequence[Any], training: bool):
        self._adapter, self._weights, self._training = adapter, weights, training
        self._taps: list[tuple[Any, Callable[[Array], None]]] = []

    def run(self, forward: Callable[[], Roots], weights: Sequence[Any]) -> list[Array | None]:
        adapter = self._adapter
        for weight in filter(adapter.is_ready, weights):
            weight.zero_grad()
        with mx.autograd.record(self._training):
            roots = [(classic(tensor), values) for tensor, values in forward()]
            # Backward refuses a head that is in no graph, as a constant would be.
            heads = [mx.nd.broadcast_add(tensor, self._leaf(tensor)) for tensor, _ in roots]
        if heads:
            upstream = [
                mx.nd.array(values.reshape(tensor.shape), tensor.ctx, tensor.dtype)
                for tensor, values in roots
            ]
            mx.autograd.backward(heads, upstream, train_mode=self._training)
        while self._taps:
            leaf, deliver = self._taps.pop()
            deliver(adapter.to_numpy(leaf.grad))
        return [adapter.to_numpy(weight.grad()) if adapter.is_ready(weight) else None for weight in weights]

    def _leaf(self, like: Any) -> Any:
        with mx.autograd.pause():
            zero = mx.nd.zeros_like(like)
        zero.attach_grad()
        return zero

    def constant(self, values: Array, dtype: str) -> Any:
        with mx.autograd.pause():
            return self._adapter.beside(self._weights, values, dtype)

    def tap(self, tensor: Any, deliver: Callable[[Array], None]) -> Any:
        """Only of a constant: there are no backward hooks, and `attach_grad` cuts the graph."""
        if not mx.autograd.is_recording():
            return None
        tensor.attach_grad()
        self._taps.append((tensor, deliver))
        return tensor * 1

    def hold(self, tensor: Any) -> Any:
        """MXNet refuses to modify a recorded array in place."""
        return tensor if mx.autograd.is_recording() else tensor.detach()
