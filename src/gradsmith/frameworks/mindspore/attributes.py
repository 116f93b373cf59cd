"""The link between a layer's attributes and its op, in PyNative mode and in compiled graphs."""

import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mindspore import cells, operators
from gradsmith.frameworks.mindspore.graph.graphs import Source
from gradsmith.frameworks.mindspore.graph.specialise import exported
from gradsmith.frameworks.mindspore.scratch import unique_name
from gradsmith.frameworks.mindspore.tensors import Symbol, is_learned, name_of
from gradsmith.language.signature import Signature
from gradsmith.runtime import layers
from gradsmith.runtime.op import definition_of
from gradsmith.runtime.operands import DYNAMIC, Shape, broadcast


class Attributes:
    """One layer's attributes. It passes them to the op, and keeps compiled graphs up to date with them."""

    def __init__(self, layer: nn.Cell):
        definition_of(layer.op, "A layer")
        # Weakly, so that a layer and its tensors go as soon as they are dropped.
        self._layer = weakref.proxy(layer)
        # Compiled graphs read numbers and the mode from these. They are in no Cell, so in no checkpoint.
        self._live: dict[str, Parameter] = {}
        self._is_compiled = False
        self._exported_in: weakref.WeakSet[nn.Cell] = weakref.WeakSet()

    @property
    def _signature(self) -> Signature:
        signature: Signature = self._layer.op._definition.signature
        return signature

    def bound(self) -> list[str]:
        """The inputs that were bound at construction, or have been registered since."""
        layer = self._layer
        inputs = self._signature.inputs
        return [
            name for name in inputs if name in layer._axes or name in layer._params or name in layer._buffers
        ]

    def eager(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        return self._layer.op(**self._arguments(inputs, options, lambda name: getattr(self._layer, name)))

    def compiled(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        source, definition, net = Source(), self._layer.op._definition, exported()
        # A file can hold only constants and the Parameters of Cells.
        is_live = net is None
        arguments = self._arguments(inputs, options, lambda name: self._symbol(name, source, is_live))
        if is_live and layers.MODE in definition.signature.options:
            training, evaluating = (
                source.call(definition, (), {**arguments, layers.MODE: mode}) for mode in (True, False)
            )
            body = [cells.define(f"if {arguments[layers.MODE].expression}", training), *evaluating]
        else:
            body = source.call(definition, (), arguments)
        self._is_compiled |= is_live
        if isinstance(net, nn.Cell):
            self._exported_in.add(net)
        return source.load(body)

    def took_over(self, name: str, value: Any) -> bool:
        """Passes a new attribute on to compiled graphs, or raises. True if there is nothing left to store."""
        if name not in self._signature.defaults and name != "op":
            return False
        self._forget_exports()
        old = getattr(self._layer, name, None)
        is_data = isinstance(value, Tensor | numbers.Real) and not isinstance(value, Parameter)
        if isinstance(old, Parameter) and is_data:
            self._fill(name, old, value)
            return True
        old, new = self._plain(name, old), self._plain(name, value)
        if name in self._live and type(new) is type(old):
            self._fill(name, self._live[name], new)
        elif self._is_compiled and not _is_same(new, old):
            raise GradsmithError(
                f"`{name}` of this `{self._signature.name}` layer is fixed in a compiled graph, which would "
                f"keep the old value.\nSet it before the first compiled call, or make a new layer. Only "
                f"floats, and the values of Parameters, can change later."
            )
        return False

    def _forget_exports(self) -> None:
        """Drops the graphs of earlier exports, or the next export would write one of them again."""
        for net in self._exported_in:
            net.compile_cache.difference_update(
                [key for key in net.compile_cache if key.startswith("export")]
            )

    def _fill(self, name: str, parameter: Parameter, value: Any) -> None:
        """Writes to a Parameter in place. After `set_data`, MindSpore 2.10's graphs read the old memory."""
        if not isinstance(value, Tensor):
            value = Tensor(np.full(parameter.shape, value))
        if value.shape != parameter.shape:
            raise GradsmithError(
                f"`{name}` of `{self._signature.name}` has the shape {parameter.shape}, and got a tensor of "
                f"shape {value.shape}.\nAssign a new `ms.Parameter` to change its shape."
            )
        ops.assign(parameter, operators.rounded(value, parameter.dtype))

    def _plain(self, name: str, value: Any) -> Any:
        """An attribute as the op takes it."""
        if name in self._signature.options:
            return bool(value) if name == layers.MODE else self._signature.option(name, value)
        return float(value) if isinstance(value, numbers.Real) else value

    def _symbol(self, name: str, source: Source, is_live: bool) -> Any:
        value = self._plain(name, getattr(self._layer, name))
        if isinstance(value, Tensor):
            held = value if is_live or name in self._layer._params else Tensor(value)
            return Symbol(
                source.name(held),
                value.shape,
                name_of(value.dtype),
                is_learned=is_learned(value),
                is_held=True,
            )
        if not is_live or not (type(value) is float or name == layers.MODE):
            return value
        if name not in self._live:
            self._live[name] = Parameter(Tensor(np.array(value)), unique_name(), requires_grad=False)
        return Symbol(source.name(self._live[name]), value=value)

    def _arguments(
        self, inputs: tuple[Any, ...], options: Mapping[str, Any], read: Callable[[str], Any]
    ) -> dict[str, Any]:
        bound = self.bound()
        arguments = layers.call_inputs(self._layer.op._definition, bound, inputs, options)
        data = [
            value.shape
            for value in layers.data_of(self._layer.op._definition, arguments)
            if isinstance(value, Tensor | Symbol)
        ]
        arguments.update(
            {name: self._aligned(name, read(name), data) for name in bound if name not in arguments}
        )
        layers.refuse_unread_tensors(self._layer, arguments)
        return {**arguments, **{name: read(name) for name in self._signature.options}}

    def _aligned(self, name: str, value: Any, data: list[Shape]) -> Any:
        if not data or not isinstance(value, Tensor | Symbol) or len(value.shape) != 1:
            return value
        try:
            widest = data[0] if len(data) == 1 else broadcast(data)
        except ValueError:
            return value  # The op names the inputs that do not fit.
        # A dynamic size is taken on trust.
        sizes = [value.shape[0] if size == DYNAMIC else size for size in widest]
        layer = self._layer
        shape = layers.aligned_shape(
            layer.op._definition,
            name,
            value.shape,
            layer._axes.get(name),
            sizes,
            getattr(layer, "axis", None),
        )
        if shape == value.shape:
            return value
        if isinstance(value, Symbol):
            return Symbol(f"ops.reshape({value.expression}, {shape})", shape, value.dtype)
        return ops.reshape(value, shape)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and a == b)
