"""JAX's gradient hook: it runs any graph so that its derivatives, of every order, are ours.

`custom_vjp` has no forward mode. With `custom_jvp` alone JAX would transpose our tangent itself, which puts a
zero in front of an infinite slope, and cannot express a rule that is not linear in `dy`. So the tangent is a
primitive: its value is our forward mode, and its transpose is our backward. Both are graphs, run from here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradsmith.compiler.differentiate import Usage, differentiate, tangents
from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.memo import per_graph
from gradsmith.frameworks.jax import portable, scans
from gradsmith.runtime.call import Task
from gradsmith.runtime.portable import Portable


def usage(wanted: Sequence[int]) -> Usage:
    """A usage that says nothing of shapes, so that one backward serves every batch and shard."""
    return Usage(frozenset(wanted))


def run(task: Task, values: Sequence[Any]) -> list[Array]:
    """The task's outputs, with our derivatives."""
    return _differentiable(task.graph, task)(*values)


def _sum_to(value: Array, likes: Sequence[Array]) -> Array:
    return portable.summed(value, portable.broadcast(likes, value.dtype.name))


PORTABLE = Portable(run, _sum_to, portable.rounded)


@per_graph
def _differentiable(graph: Graph, task: Task) -> Callable[..., list[Array]]:
    def value(*values: Array) -> list[Array]:
        if isinstance(graph, Scan):
            results = scans.evaluate(graph, values, task.compute)
        else:
            results = portable.evaluate(graph, values, task.compute)
        return [*map(portable.rounded, results, task.result_dtypes)]

    value.__name__ = value.__qualname__ = task.graph.name
    wrapped = jax.custom_jvp(value)

    def with_tangents(values: Sequence[Array], directions: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        moving = tuple(i for i, direction in enumerate(directions) if not isinstance(direction, SymbolicZero))
        linear = _Linear.of(task, moving)
        operands = [*(values[i] for i in linear.kept), *(directions[i] for i in moving)]
        # Through `wrapped`, or a second derivative would be JAX's own.
        return wrapped(*values), _TANGENT.bind(*operands, linear=linear)

    wrapped.defjvp(with_tangents, symbolic_zeros=True)
    return jax.jit(wrapped, inline=True)


@dataclass(frozen=True)
class _Linear:
    """The parameter of the tangent primitive: its task, and what its operands are.

    They are the task's inputs at the positions `kept`, then a tangent for each input at `moving`.
    """

    task: Task
    moving: tuple[int, ...]
    kept: tuple[int, ...]

    @staticmethod
    def of(task: Task, moving: tuple[int, ...]) -> "_Linear":
        # JAX saves every operand. So an input that backward does not read is left out if it has a tangent,
        # from which its shape and dtype can be told.
        backward = differentiate(task.graph, usage(moving))
        kept = (i for i, node in enumerate(task.graph.inputs) if i not in moving or backward.reads(node))
        return _Linear(task, moving, tuple(kept))

    def split(self, operands: Sequence[Any]) -> tuple[list[Array], Sequence[Any]]:
        """Every input, with zeros for those not kept, and the tangents."""
        directions = operands[len(self.kept) :]
        values = dict(zip(self.kept, operands, strict=False))
        for position, direction in zip(self.moving, directions, strict=True):
            if position not in values:
                kind = direction.aval if isinstance(direction, ad.UndefinedPrimal) else jax.typeof(direction)
                values[position] = ad.zeros_like_aval(kind)
        return [values[position] for position in sorted(values)], directions


def _forward_mode(*operands: Array, linear: _Linear) -> list[Array]:
    values, directions = linear.split(operands)
    task = linear.task
    return run(task.derived(tangents(task.graph, linear.moving), task.result), [*values, *directions])


def _types(*kinds: Any, linear: _Linear) -> list[Any]:
    task = linear.task

    def like(*operands: Array) -> list[Array]:
        arrays = [portable.broadcast(operands, dtype) for dtype in task.result_dtypes]
        if isinstance(scan := task.graph, Scan):
            arrays[scan.sequences :] = [scans.one_step(one, scan.axis) for one in arrays[scan.sequences :]]
        return arrays

    return list(jax.make_jaxpr(like)(*kinds).out_avals)


def _transposed(dys: Sequence[Any], *operands: Any, linear: _Linear) -> list[Array | None]:
    if all(isinstance(dy, ad.Zero) for dy in dys):
        return [None] * len(operands)
    values, directions = linear.split(operands)
    task, unused = linear.task, frozenset(index for index, dy in enumerate(dys) if isinstance(dy, ad.Zero))
    backward = differentiate(task.graph, usage(linear.moving)._replace(unused=unused))
    known = dict(zip((*backward.dys, *task.graph.inputs), (*dys, *values), strict=True))
    found = PORTABLE.gradients(task, backward, known, values, [task.compute] * len(values))
    results: list[Array | None] = [None] * len(linear.kept)
    for position, direction in zip(linear.moving, directions, strict=True):
        gradient = found[position] if isinstance(direction, ad.UndefinedPrimal) else None
        results.append(None if gradient is None else portable.rounded(gradient, direction.aval.dtype.name))
    return results


def _differentiated(operands: Sequence[Array], directions: Sequence[Any], *, linear: _Linear) -> Any:
    moving = [i for i, direction in enumerate(directions) if not isinstance(direction, ad.Zero)]

    def forward_mode(*moved: Array) -> list[Array]:
        changed = dict(zip(moving, moved, strict=True))
        return _forward_mode(*(changed.get(i, operand) for i, operand in enumerate(operands)), linear=linear)

    _, results = jax.jvp(forward_mode, [operands[i] for i in moving], [directions[i] for i in moving])
    return _TANGENT.bind(*operands, linear=linear), results


def _batched(operands: Sequence[Array], axes: Sequence[int | None], *, linear: _Linear) -> Any:
    """The primitive's rule for `vmap`. The batch becomes one more axis, in front of all that broadcast."""
    rank = max(jnp.ndim(operand) - (axis is not None) for operand, axis in zip(operands, axes, strict=True))
    aligned = [
        operand
        if axis is None
        else jnp.expand_dims(jnp.moveaxis(operand, axis, 0), range(1, 2 + rank - operand.ndim))
        for operand, axis in zip(operands, axes, strict=True)
    ]
    # An input and its tangent need one shape, though only one of them may be batched.
    for second, position in enumerate(linear.moving, len(linear.kept)):
        if position in linear.kept:
            first = linear.kept.index(position)
            aligned[first], aligned[second] = jnp.broadcast_arrays(aligned[first], aligned[second])
    results = _TANGENT.bind(*aligned, linear=linear)
    return results, [0] * len(results)


_TANGENT: Any = Primitive("gradsmith_tangent")
_TANGENT.multiple_results = True
_TANGENT.def_impl(_forward_mode)
_TANGENT.def_abstract_eval(_types)
mlir.register_lowering(_TANGENT, mlir.lower_fun(_forward_mode, multiple_results=True))
ad.primitive_transposes[_TANGENT] = _transposed
ad.primitive_jvps[_TANGENT] = _differentiated
batching.primitive_batchers[_TANGENT] = _batched
