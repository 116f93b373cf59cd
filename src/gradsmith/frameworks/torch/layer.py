"""`gs.torch.Layer`: an op as a torch module."""

from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from gradsmith.frameworks.torch import distributed
from gradsmith.frameworks.torch.tensors import DTYPES, broadcast, is_jit_tracing
from gradsmith.language.state import Buffer, Description
from gradsmith.runtime import layers
from gradsmith.runtime.op import Op

# A tuple, because torch 2.9's compiler cannot trace a union of types.
_TENSORS = (Tensor, Proxy)


class Layer(nn.Module):
    """An op as a module. Keywords bind its inputs and options, and become attributes of the same names.

    Bind an input to a `gs.Param`, a `gs.Buffer` or a number. The inputs left over are the call's arguments.
    """

    # A pickle holds this name and the attributes `op`, `_axes` and `_initial`, so they all have to stay.
    __module__ = "gradsmith.torch"
    # The inputs that have been assigned a plain tensor. It takes the place of their default, and unlike a
    # bound value gives way to an argument: a subclass may keep a tensor under that name and pass it itself.
    _assigned: tuple[str, ...] = ()

    def __init__(self, op: Op[...], /, **arguments: Any):
        super().__init__()
        self.op = op
        self._axes: dict[str, int | None] = {}
        self._initial: dict[str, Tensor] = {}
        state, plain, self._axes = layers.bindings(
            op, arguments, lambda name: name in vars(self) or hasattr(Layer, name), nn.Parameter
        )
        for name, value in plain.items():
            setattr(self, name, value)
        for name, description in state.items():
            self._initial[name] = _initial(description)
            if isinstance(description, Buffer):
                self.register_buffer(name, _tensor(description), persistent=description._persistent)
            else:
                self.register_parameter(name, nn.Parameter(_tensor(description)))

    def __setattr__(self, name: str, value: Any) -> None:
        is_binding = layers.binds_input(self, name, value)
        super().__setattr__(name, value)
        if is_binding:
            self._axes.setdefault(name, None)
        elif isinstance(value, Tensor) and layers.has_default(self, name) and name not in self._assigned:
            self._assigned += (name,)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        # It stays bound even if pruning or a parametrisation later makes it a plain attribute.
        if name in self.op._definition.signature.inputs:
            self._axes.setdefault(name, None)

    def reset_parameters(self) -> None:
        """Gives parameters and buffers their first values again, as after `to_empty`."""
        with torch.no_grad():
            for name, value in self._initial.items():
                tensor = getattr(self, name)
                tensor.copy_(distributed.placed_like(tensor, value))

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        definition = self.op._definition
        signature = definition.signature
        if type(args) is tuple and len(args) == 1 and type(args[0]) is Tensor and not kwargs:  # noqa: SIM102
            if not (self._axes or self._buffers or self._assigned):
                # The usual call. What follows would cost as much as a small kernel.
                options = {}
                for name in signature.options:
                    options[name] = getattr(self, name)
                return self.op(*args, **options)  # type: ignore[no-any-return]
        bound = self._bound()
        if type(args) is not tuple:
            # At the root of a trace, `torch.fx` gives one proxy for all the arguments.
            args, kwargs = tuple(args[i] for i in range(len(signature.inputs) - len(bound))), {}
        inputs = layers.call_inputs(definition, bound, args, kwargs)
        data = [value for value in layers.data_of(definition, inputs) if isinstance(value, _TENSORS)]
        if data and isinstance(data[0], Proxy) and self._is_leaf_of(data[0].tracer):
            return self._as_node(data[0].tracer, args, kwargs)
        for name in self._assigned:
            if isinstance(getattr(self, name, None), Tensor):
                bound.append(name)
        for name in bound:
            if name not in inputs:
                inputs[name] = self._aligned(name, data)
        result: Tensor = self.op(**inputs, **{name: getattr(self, name) for name in signature.options})
        return result

    def _is_leaf_of(self, tracer: Any) -> bool:
        """Whether `torch.fx` keeps this layer whole, like a built-in, so its options can still change."""
        return type(self).forward is Layer.forward and getattr(tracer, "root", self) is not self

    def _as_node(self, tracer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        path = tracer.path_of_module(self)
        if self._forward_pre_hooks or self._forward_hooks:
            # The tracer has recorded these hooks, so a call of the module would run them twice.
            module = tracer.create_proxy("get_attr", path, (), {})
            return cast(Tensor, tracer.create_proxy("call_method", "forward", (module, *args), kwargs))
        return cast(Tensor, tracer.create_proxy("call_module", path, args, kwargs))

    def __prepare_scriptable__(self) -> NoReturn:
        self.op.__prepare_scriptable__()

    def _bound(self) -> list[str]:
        """The inputs that were bound at construction, or have been registered since."""
        inputs = self.op._definition.signature.inputs
        return [name for name in inputs if name in self._axes or name in self._buffers]

    def _aligned(self, name: str, data: list[Any]) -> Any:
        value, axis = getattr(self, name), self._axes.get(name)
        if not data or not isinstance(value, _TENSORS):
            return value
        if isinstance(data[0], Proxy) or is_jit_tracing():
            # Sizes are symbolic here, and cannot be checked.
            if axis is None:
                return value
            rank, definition = data[0].dim(), self.op._definition
            following = rank - 1 - axis if axis >= 0 else -1 - axis
            if definition.is_scan and name in definition.signature.states:
                # A state lacks the time axis.
                following = following - (self.axis % rank > axis % rank)
            return value.reshape((-1,) + (1,) * following)
        try:
            widest = data[0].shape if len(data) == 1 else broadcast([tensor.shape for tensor in data])
        except (ValueError, RuntimeError):
            return value  # The op names the inputs that do not fit.
        assert isinstance(value, Tensor)
        shape = layers.aligned_shape(
            self.op._definition, name, value.shape, axis, widest, getattr(self, "axis", None)
        )
        return value if len(shape) == value.dim() else value.reshape(shape)

    def extra_repr(self) -> str:
        return layers.summary(self, self._bound(), self._kind_of)

    def _kind_of(self, name: str) -> str | None:
        if not isinstance(getattr(self, name), Tensor):
            return None
        return "Buffer" if name in self._buffers else "Param"


def _initial(state: Description) -> Tensor:
    """The first value, as one number if that is enough. It is on the CPU even for a layer made on meta."""
    value = state._value
    is_uniform = value.size > 0 and (value == value.flat[0]).all()
    return torch.tensor(value.flat[0] if is_uniform else value, dtype=torch.float64, device="cpu")


def _tensor(state: Description) -> Tensor:
    return torch.tensor(
        state._value, dtype=DTYPES[state._dtype] if state._dtype else torch.get_default_dtype()
    )
