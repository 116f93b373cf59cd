"""`gs.keras.Layer`. It hands the backend's own tensors to the op, which takes it from there."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from gradsmith.errors import GradsmithError
from gradsmith.frameworks.keras import saving
from gradsmith.language.introspection import read_signature
from gradsmith.language.state import Buffer, Description, Param
from gradsmith.runtime import layers
from gradsmith.runtime.dispatch import entry_of
from gradsmith.runtime.op import Op, definition_of

_KERAS_ARGUMENTS = ("name", "dtype", "trainable", "autocast", "activity_regularizer")
# These keep a Python value in a graph for good. `torch.compile` notices when one changes.
_TRACING_BACKENDS = ("jax", "tensorflow")


class Layer(keras.Layer):  # type: ignore[misc]
    """An op as a Keras layer. Keywords bind its inputs and options, and become attributes of the same names.

    Bind an input to a `gs.Param`, a `gs.Buffer` or a number. The inputs left over are the call's arguments.
    Keras's own keywords, such as `name` and `dtype`, keep their meaning.
    """

    # Saved models hold this name.
    __module__ = "gradsmith.keras"

    def __init__(self, op: Op[...], /, **arguments: Any):
        own = definition_of(op, "A layer").signature.defaults
        super().__init__(
            **{
                name: arguments.pop(name)
                for name in _KERAS_ARGUMENTS
                if name in arguments and name not in own
            }
        )
        self.op = op
        self.supports_masking = True
        self._is_in_graph, self._results = False, 1
        # The other backends have a global generator.
        self._seeds = keras.random.SeedGenerator() if keras.backend.backend() == "jax" else None
        state, plain, axes = layers.bindings(
            op, arguments, lambda name: name in vars(self) or hasattr(Layer, name), keras.Variable
        )
        for name, value in plain.items():
            setattr(self, name, value)
        for name, description in state.items():
            setattr(self, name, self._variable(name, description))
        shared = {name: _described(one) for name, one in plain.items() if isinstance(one, keras.Variable)}
        self._descriptions, self._axes = {**state, **shared}, axes
        self._arguments: frozenset[str] = frozenset({*plain, *state})

    def _variable(self, name: str, state: Description) -> Any:
        return self.add_weight(
            name=name,
            shape=state._value.shape,
            initializer=lambda shape, dtype: keras.ops.convert_to_tensor(state._value, dtype),
            dtype=state._dtype,
            trainable=isinstance(state, Param),
            # Under mixed precision the op still computes in float32, so a narrower copy would only lose bits.
            autocast=False,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = layers.binds_input(self, name, value)
        if "_arguments" not in vars(self) or not (is_new or name in self._arguments or name == "op"):
            super().__setattr__(name, value)
            return
        current = getattr(self, name, None)
        if isinstance(current, keras.Variable) and not isinstance(value, keras.Variable):
            self._assign(name, current, value)
            return
        if self._is_in_graph and not _is_same(current, value):
            raise GradsmithError(
                f"`{name}` of `{self.op.__name__}` cannot change, because Keras has traced this layer "
                f"into a graph that would keep the old value.\nTo change a number during training, make "
                f"the layer with `{name}=gs.Buffer(...)`. For anything else, make a new layer."
            )
        super().__setattr__(name, value)
        if isinstance(current, keras.Variable) and current is not value:
            # Or it would stay among the weights, and in saved files.
            self._untrack_variable(current)
        if is_new:
            self._axes.setdefault(name, None)
            self._arguments = self._arguments | {name}

    def _assign(self, name: str, variable: Any, value: Any) -> None:
        # On JAX, Keras 3.16 takes the values out of the variables for an epoch, and then overwrites them.
        if self._is_in_graph and getattr(variable, "_value", True) is None:
            raise GradsmithError(
                f"`{name}` of `{self.op.__name__}` cannot change now, because `fit` holds its value.\n"
                f"Change it between epochs, or reach the layer through the callback's `self.model`."
            )
        if isinstance(value, numbers.Real):
            value = keras.ops.full(variable.shape, value, variable.dtype)
        elif getattr(value, "shape", None) is None or tuple(value.shape) != tuple(variable.shape):
            raise GradsmithError(
                f"`{name}` of `{self.op.__name__}` is a variable of shape {tuple(variable.shape)}, which "
                f"this `{type(value).__name__}` cannot fill.\n"
                f"Assign a number, a tensor of that shape, or a variable."
            )
        variable.assign(value)

    @property
    def input_dtype(self) -> str:
        """The dtype that Keras casts arguments to. A scan's states stay wide, so `call` narrows its data."""
        own: str = super().input_dtype
        return "float32" if self._is_scan and own in ("float16", "bfloat16") else own

    @property
    def _is_scan(self) -> bool:
        return self.op._definition.step is not self.op._definition

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        definition = self.op._definition
        signature = definition.signature
        if len(args) == 1 and isinstance(args[0], list | tuple):
            args = tuple(args[0])
        bound = [
            name
            for name in signature.inputs
            if name in self._axes or isinstance(getattr(self, name, None), keras.Variable)
        ]
        operands = layers.call_inputs(definition, bound, args, kwargs)
        for name, value in operands.items() if self._is_scan and self.autocast else ():
            if name not in signature.states:
                operands[name] = self.dtype_policy.convert_input(value, True, self.compute_dtype)
        data = _widest(
            [value.shape for value in layers.data_of(definition, operands) if keras.ops.is_tensor(value)]
        )
        operands.update({name: self._aligned(name, data) for name in bound if name not in operands})
        layers.refuse_unread_tensors(self, operands)
        for name in signature.options:
            operands[name] = bool(training) if name == layers.MODE else as_operand(getattr(self, name))
        if self._seeds is not None and definition.bind((), operands)[0].noise:
            operands.setdefault("key", self._seeds.next())
        result = self.op(**operands)
        self._results = len(result) if isinstance(result, tuple) else 1
        if not self._is_in_graph and _is_in_graph(keras.tree.flatten(result)[0]):
            self._is_in_graph = True
        return result

    def _aligned(self, name: str, data: list[Any] | None) -> Any:
        value, axis = as_operand(getattr(self, name)), self._axes.get(name)
        if data is None or len(getattr(value, "shape", ())) != 1:
            return value
        if axis is not None and -len(data) <= axis < len(data) and data[axis] is None:
            data = [*data]
            data[axis] = value.shape[0]
        shape = layers.aligned_shape(
            self.op._definition, name, value.shape, axis, data, getattr(self, "axis", None)
        )
        return value if len(shape) == 1 else keras.ops.reshape(value, shape)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # From `call`. The default would ask `compute_output_shape`, which knows no dtype.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return keras.tree.map_structure(lambda spec: spec.shape, self.compute_output_spec(inputs))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        masks = [mask for mask in keras.tree.flatten(previous_mask) if mask is not None]
        if not masks:
            return None
        # Keras pairs the results with these in order. A scan's last states have no time axis, and get none.
        states = self.op._definition.signature.states if self._is_scan and self.return_state else ()
        count = self._results - len(states)
        # The mask of a first state lacks the time axis, and says nothing of the steps.
        rank = max(len(mask.shape) for mask in masks)
        mask = reduce(keras.ops.logical_and, [mask for mask in masks if len(mask.shape) == rank])
        return mask if self._results == 1 else [mask] * count + [None] * (self._results - count)

    def get_config(self) -> dict[str, Any]:
        arguments = {name: self._argument_config(name) for name in sorted(self._arguments)}
        own = {"autocast": self.autocast, **self.op.get_config(), "arguments": arguments}
        return {**super().get_config(), **own}

    def _argument_config(self, name: str) -> Any:
        if name in self._descriptions:
            return saving.state_config(self._descriptions[name])
        value = getattr(self, name)
        # A subclass that put a variable here will do so again.
        return 0.0 if isinstance(value, keras.Variable) else value

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Layer":
        arguments = saving.arguments_from(config)
        others = {
            name: value for name, value in config.items() if name not in ("op", "arguments", "autocast")
        }
        if _takes_op(cls):
            layer = cls(saving.op_from(config), **arguments, **others)
        else:
            layer = cls(**others)  # type: ignore[call-arg]
            for name, value in arguments.items():
                if not isinstance(value, Description):
                    setattr(layer, name, value)
        layer.autocast = config.get("autocast", True)
        return layer

    def save_own_variables(self, store: Any) -> None:
        for key, variable in self._stored().items():
            store[key] = variable

    def load_own_variables(self, store: Any) -> None:
        stored = self._stored()
        if set(store.keys()) != set(stored):
            raise GradsmithError(
                f"The layer {self.name!r} has the weights {sorted(stored)}, and the file has "
                f"{sorted(store.keys())}.\nMake the layer with the arguments that it was saved with."
            )
        for key, variable in stored.items():
            variable.assign(store[key])

    def _stored(self) -> dict[str, Any]:
        """Persistent state by the op's names. A subclass's variables go by number, as Keras has them."""
        variables: dict[str, Any] = {}
        super().save_own_variables(variables)
        bound = {name: getattr(self, name) for name in self._descriptions}
        others = [one for one in variables.values() if not any(one is known for known in bound.values())]
        for name, state in self._descriptions.items():
            if isinstance(state, Buffer) and not state._persistent:
                del bound[name]
        return {**bound, **{str(index): variable for index, variable in enumerate(others)}}


def _described(variable: Any) -> Description:
    """A variable that was made elsewhere, for the config. A file cannot say that two layers share one."""
    value = keras.ops.convert_to_numpy(variable)
    return (Param if variable.trainable else Buffer)(value, dtype=variable.dtype)


def as_operand(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value.value) if isinstance(value, keras.Variable) else value


def _is_in_graph(tensor: Any) -> bool:
    """Whether the tensor is in a graph that lasts. Keras throws away the one that it traces for shapes."""
    backend = keras.backend.backend()
    return backend in _TRACING_BACKENDS and not in_symbolic_scope() and entry_of(backend).is_traced(tensor)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _widest(shapes: Sequence[Sequence[Any]]) -> list[Any] | None:
    """The shapes broadcast together, with None for an unknown size. The op checks that they do broadcast."""
    if not shapes:
        return None
    widest = []
    for sizes in itertools.zip_longest(*(reversed(tuple(shape)) for shape in shapes), fillvalue=1):
        known = [size for size in sizes if isinstance(size, int)]
        widest.append(next((size for size in known if size != 1), 1 if len(known) == len(sizes) else None))
    return widest[::-1]


def _takes_op(kind: type) -> bool:
    """Whether the class's constructor takes an op. That of a subclass may choose the op itself."""
    _, *parameters = read_signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return any(first.name == "op" or first.kind is first.VAR_POSITIONAL for first in parameters[:1])


keras.saving.register_keras_serializable(saving.PACKAGE, "Layer")(Layer)
