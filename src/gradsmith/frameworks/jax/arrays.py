"""Checks a call's operands, and draws its noise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.jax import portable
from gradsmith.frameworks.jax.general import Task
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.language.state import FLOAT_DTYPES
from gradsmith.runtime import operands

KEY = "key"


class Call(NamedTuple):
    program: Program
    values: list[Any]  # arrays and floats
    dtypes: operands.Dtypes
    shapes: list[operands.Shape]  # of the values, then of the noise
    shape: operands.Shape
    key: Any

    @property
    def task(self) -> Task:
        return Task(self.program.graph, *self.dtypes)

    def wanted(self) -> list[int]:
        return [i for i in range(self.program.arity) if not isinstance(self.values[i], float)]

    def arrays(self) -> list[Any]:
        """One for each input of the graph. Numbers are arrays too, so that a new value compiles nothing."""
        compute = self.dtypes.compute
        arrays = [portable.number(v, compute) if isinstance(v, float) else v for v in self.values]
        if self.program.noise:
            for key, shape in zip(self._keys(), self.shapes[len(self.values) :], strict=True):
                arrays.append(jax.random.uniform(key, shape, compute))
        return arrays

    def _keys(self) -> Array:
        name = self.program.name
        if self.key is None:
            has_own = KEY in map(self.program.label, range(len(self.values)))
            fix = f"Rename its own parameter `{KEY}`, and pass" if has_own else "Pass"
            raise GradsmithError(
                f"`{name}` draws noise, and JAX has no global generator, so it needs `key=`.\n"
                f"{fix} a new key on each call, as in `{name}(x, key=jax.random.key(0))`."
            )
        try:
            return jax.random.split(self.key, len(self.program.noise))
        except (TypeError, ValueError) as error:
            raise GradsmithError(
                f"`key=` of `{name}` is not one random key.\nMake it with `jax.random.key(seed)`, and map "
                f"over several with `jax.vmap`."
            ) from error


def checked(definition: Definition, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    options = dict(kwargs)
    key = None if KEY in definition.signature.defaults else options.pop(KEY, None)
    program, given = definition.bind(args, options)
    values = [_operand(program, position, value) for position, value in enumerate(given)]
    dtypes = operands.dtypes(program, _deciding_dtypes(values, program.arity))
    shapes = [() if isinstance(value, float) else value.shape for value in values]
    try:
        # JAX's own function, which knows the symbolic sizes of `jax.export`.
        shape = jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise operands.not_broadcastable(program, shapes) from None
    shapes = program.with_noise(shapes, lambda some: jnp.broadcast_shapes(*some))
    return Call(program, values, dtypes, shapes, shape, key)


def as_array(value: Any) -> Array | None:
    """None unless the value is one of JAX's dense arrays, or stands for one as a Keras variable does."""
    if isinstance(value, Array):
        return value
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value.__jax_array__())
    # While it traces, JAX wraps NumPy's arrays in a type of its own.
    return jnp.asarray(value) if framework_of(type(value)) == "jax" and hasattr(value, "__array__") else None


def _operand(program: Program, position: int, value: Any) -> Any:
    if type(value).__module__.startswith("jax.experimental.sparse"):
        raise GradsmithError(
            f"{operands.describe(program, position)} is a sparse array, and ops need dense ones.\n"
            f"Convert it with `.todense()`."
        )
    array = as_array(value)
    if array is None:
        return operands.number(program, position, value, "jax")
    is_traced_option = position >= program.arity and isinstance(array, jax.core.Tracer)
    return _refusing_gradient(program, position, array) if is_traced_option else array


def _refusing_gradient(program: Program, position: int, option: Array) -> Array:
    def refuse(values: Any, directions: Any) -> Any:
        raise operands.option_needs_gradient(program, position)

    identity = jax.custom_jvp(lambda value: value)
    identity.defjvp(refuse)
    result: Array = identity(option)
    return result


def _deciding_dtypes(values: Sequence[Any], arity: int) -> list[str | None]:
    """A Python float that a transform has made an array is still a number, unless it is the only float."""
    names = [None if isinstance(value, float) else value.dtype.name for value in values]
    floats = [position for position in range(arity) if names[position] in FLOAT_DTYPES]
    weak = [position for position in floats if values[position].weak_type and not values[position].ndim]
    return names if weak == floats else [None if i in weak else name for i, name in enumerate(names)]
