"""The back end for JAX's arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.program import Program
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.jax import autograd, portable
from gradsmith.language.definition import Definition
from gradsmith.language.kinds import framework_of
from gradsmith.runtime import operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.entry import Arguments, Entry, Keywords

KEY = "key"


class _Jax(Entry):
    """The back end. A call's `extra` is its random key, or None."""

    name = "jax"
    portable = autograd.PORTABLE

    def bind(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Call:
        options = dict(kwargs)
        key = None if KEY in definition.signature.defaults else options.pop(KEY, None)
        return super().bind(definition, args, options)._replace(extra=key)

    def tensor(self, value: Any) -> Array | None:
        if isinstance(value, Array):
            return value
        if hasattr(value, "__jax_array__"):  # as a Keras variable has
            return jnp.asarray(value.__jax_array__())
        # While it traces, JAX wraps NumPy's arrays in a type of its own.
        is_wrapped = framework_of(type(value)) == "jax" and hasattr(value, "__array__")
        return jnp.asarray(value) if is_wrapped else None

    def operand(self, program: Program, position: int, value: Any) -> Array | None:
        if type(value).__module__.startswith("jax.experimental.sparse"):
            raise operands.not_dense(program, position, "a sparse array", "`.todense()`")
        array = self.tensor(value)
        if array is not None and position >= program.arity and self.is_traced(array):
            return _refusing_gradient(program, position, array)
        return array

    def dtype_of(self, tensor: Array) -> str:
        return str(tensor.dtype.name)

    def deciding(self, program: Program, values: Sequence[Any], names: list[str | None]) -> list[str | None]:
        return portable.deciding_dtypes(values, program.arity)

    def broadcast(self, shapes: Sequence[Any]) -> Any:
        try:
            # JAX's own function, which knows the symbolic sizes of `jax.export`.
            return jnp.broadcast_shapes(*shapes)
        except TypeError as error:
            raise ValueError from error

    def outline(self, value: Any) -> Any:
        """The array itself, since a sum also has to match its sharding."""
        return value

    def usage(self, call: Call) -> Usage:
        return autograd.usage(call.tensor_inputs)

    def graph_inputs(self, call: Call) -> list[Any]:
        """The inputs, with numbers as arrays, so that a new value compiles nothing."""
        compute = call.dtypes.compute
        return [portable.number(v, compute) if type(v) is float else v for v in super().graph_inputs(call)]

    def noise(self, call: Call) -> list[Array]:
        pairs = zip(_keys(call), call.noise_shapes, strict=True)
        return [jax.random.uniform(key, shape, call.dtypes.compute) for key, shape in pairs]

    def upstream(self, call: Call, dy: Array | float) -> Array:
        compute = call.dtypes.compute
        array = portable.number(dy, compute) if isinstance(dy, float) else dy.astype(compute)
        if self.broadcast([array.shape, call.shape]) != call.shape:
            raise ValueError
        like = portable.broadcast([value for value in call.values if type(value) is not float], compute)
        whole = jnp.broadcast_to(array, call.shape)
        # A scan's last state has the shape of one step.
        return portable.spread(whole, like) if like.shape == call.shape else whole

    def path(self, call: Call) -> str:
        return "portable, because XLA fuses JAX's own operators. Under `jit` it also chooses what to keep"

    def is_traced(self, tensor: Array) -> bool:
        return isinstance(tensor, jax.core.Tracer)


ENTRY = _Jax()


def _keys(call: Call) -> Array:
    """A random key for each draw."""
    program, name = call.program, call.program.name
    if call.extra is None:
        has_own = KEY in map(program.label, range(len(call.values)))
        fix = f"Rename its own parameter `{KEY}`, and pass" if has_own else "Pass"
        raise GradsmithError(
            f"`{name}` draws noise, and JAX has no global generator, so it needs `key=`.\n"
            f"{fix} a new key on each call, as in `{name}(x, key=jax.random.key(0))`."
        )
    try:
        return jax.random.split(call.extra, len(program.noise))
    except (TypeError, ValueError) as error:
        raise GradsmithError(
            f"`key=` of `{name}` is not one random key.\nMake it with `jax.random.key(seed)`, and map "
            f"over several with `jax.vmap`."
        ) from error


def _refusing_gradient(program: Program, position: int, option: Array) -> Array:
    """The option's value, which raises if it is differentiated."""

    def refuse(values: Any, directions: Any) -> Any:
        raise operands.option_needs_gradient(program, position)

    identity = jax.custom_jvp(lambda value: value)
    identity.defjvp(refuse)
    result: Array = identity(option)
    return result
