"""The adapter through which `gs.check` runs TensorFlow callables."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, final

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from gradsmith import adapters
from gradsmith.adapters import checking
from gradsmith.adapters.checking import Function, Job, RuleCall, StandIns, Transform
from gradsmith.adapters.models import Array, Member
from gradsmith.adapters.undo import Undo


@final
class Checker(adapters.Checker):
    """TensorFlow's `Checker`, on `tf.GradientTape`. A variable is a module with itself as its member."""

    symptoms: ClassVar[Mapping[str, str]] = {"custom_gradient function expected to return": "grad-count"}
    is_mutable = False
    tensor_type = (tf.Tensor, tf.Variable)
    always_seeds = False
    assigns_state = True

    def __init__(self) -> None:
        # The id of a stand-in -> the variable that has been given its values.
        self._variables: dict[Any, Any] = {}

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tf.convert_to_tensor(tensor))

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        return tf.constant(np.array(array, tf.as_dtype(dtype).as_numpy_dtype))

    def requires_grad(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable) and bool(tensor.trainable)

    def has_rule(self, value: object) -> bool:
        return bool(type(value).__module__ == tf.custom_gradient.__module__)

    def is_module(self, value: object) -> bool:
        return isinstance(value, tf.Module | tf.Variable) or hasattr(type(value), "variables")

    def members(self, module: Any) -> Iterator[Member]:
        for one in [module] if isinstance(module, tf.Variable) else module.variables:
            # One of Keras's wraps one of TensorFlow's.
            variable = one.value if isinstance(one.value, tf.Variable) else one
            yield Member(one.name.partition(":")[0], variable, True, bool(one.trainable))

    def substitute(self, layers: Sequence[Any], stand_ins: StandIns, undo: Undo) -> None:
        undo.callback(self._variables.clear)
        for variable in (member.tensor for layer in layers for member in self.members(layer)):
            undo.callback(variable.assign, variable.numpy())
            if (stand_in := stand_ins.get(id(variable))) is not None:
                variable.assign(stand_in)
                self._variables[id(stand_in)] = variable

    def rule_call(self, frame: FrameType) -> RuleCall | None:
        is_call = frame.f_code.co_name == "__call__" and self.has_rule(frame.f_locals.get("self"))
        return checking.users_call(frame) if is_call and tf.executing_eagerly() else None

    def idle_rules(self, layers: Sequence[Any]) -> list[Function]:
        return []

    def keep_generator(self, undo: Undo) -> None:
        # There is no public way to read the global seed, or the generator of op seeds that it starts.
        current = context.context()
        if (op_seeds := getattr(current, "_rng", None)) is not None:
            undo.callback(setattr, current, "_rng", copy.copy(op_seeds))
        undo.callback(tf.random.set_seed, current._seed)

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def run(self, job: Job) -> Sequence[Any]:
        sources = [job.tensors[position] for position in job.wanted]
        sources = [self._variables.get(id(one), one) for one in sources]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = job.forward(job.tensors)
        if not job.has_backward:
            return []
        pairs = job.roots(results)
        gradients: Sequence[Any] = tape.gradient([y for y, _ in pairs], sources, [dy for _, dy in pairs])
        return gradients

    def transforms(self) -> Mapping[str, Transform]:
        return {
            "under `tf.function`": lambda call, tensors, _: tf.function(call).get_concrete_function(
                list(tensors)
            )
        }
