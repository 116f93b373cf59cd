"""A hand-written Module as a standalone drop-in class, for `gradsmith port`.

The class has the Module's name and call, owns its parameters and buffers under their names, and follows the
mode. `gs.lift` takes the mode for a constant, so the Module is lifted once in each.
"""

import inspect
import re
from contextlib import suppress
from typing import Any

import numpy as np

from gradsmith.adapters import LIFTER, REPLAYER, Replayer
from gradsmith.adapters.checking import instance_of
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.adapters.emitting.drop_in import DropIn, Owned
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError, warn
from gradsmith.language.introspection import read_signature
from gradsmith.language.kinds import framework_of
from gradsmith.runtime.layers import MODE
from gradsmith.runtime.op import Op
from gradsmith.tools.emit import emit, emitter_for
from gradsmith.tools.lift import Lifted, lift_with_state, warn_of_shapes
from gradsmith.tools.model.tree import Tree

_WITHOUT_A_CLASS = ("jax", "gradsmith")


def module_of(subject: Any) -> Tree[Replayer] | None:
    """The tree of a Module, or of a new instance of a Module's class. None for anything else."""
    kind = subject if isinstance(subject, type) else type(subject)
    if (framework := framework_of(kind)) not in LIFTER.frameworks() or framework is None:
        return None
    adapter = REPLAYER.of(framework)
    with suppress(TypeError):
        if adapter.is_module(object.__new__(kind)):
            return Tree(instance_of(subject), framework, adapter)
    return None


def emit_drop_in(tree: Tree[Replayer], target: str) -> str:
    """The source of the class. A target that has no classes gets a function, which takes the state."""
    adapter, name = tree.adapter, type(tree.model).__name__
    has_class = target not in _WITHOUT_A_CLASS
    present, examples = _lifted(tree) if has_class else (lift_with_state(tree.model, ()), ())
    modes = _in_each_mode(tree, present, examples)
    ops = [one.op for one in modes]
    used = {key: value for one in modes for key, value in one.state.items()}
    inputs, is_training = [one.input for one in used.values()], adapter.is_training(tree.model)
    if not has_class:
        warn_of_shapes(present)
        return emit(_combined(name, ops, inputs, is_training) if len(ops) > 1 else present.op, target)
    op = _combined(_function_name(name, ops), ops, inputs, False)
    # In each call, the data is the first input.
    rank = np.ndim(examples[0]) if examples else None
    state = []
    for (path, *aliases), member in tree.members():
        values, dtype = adapter.values_of(member.tensor), adapter.dtype_of(member.tensor)
        one = Owned(path, values, dtype, member.is_parameter, member.trainable, member.persistent, aliases)
        if path in used:
            one = one._replace(input=used[path].input, shape=used[path].shape)
            if one.shape and len(one.shape) == rank and max(one.shape) == values.size:
                one = one._replace(axis=one.shape.index(values.size))
        state.append(one)
    emitter = emitter_for(target)
    return emitter.write(Draft(op._definition, emitter.helpers, DropIn(name, state)))


def _in_each_mode(tree: Tree[Replayer], present: Lifted, examples: tuple[Any, ...]) -> list[Lifted]:
    """The Module lifted for eval and for training, or once if it is the same in both."""
    adapter, name = tree.adapter, type(tree.model).__name__
    is_training = adapter.is_training(tree.model)
    with Undo() as undo:
        for module in tree.modules.values():
            undo.callback(adapter.set_training, module, adapter.is_training(module))
            adapter.set_training(module, not is_training)
        try:
            other = lift_with_state(tree.model, examples)
        except GradsmithError as error:
            words = ("training", "eval") if is_training else ("eval", "training")
            warn(f"The port always acts as `{name}` does in {words[0]} mode. In {words[1]} mode, {error}")
        else:
            if emit(other.op, "gradsmith") != emit(present.op, "gradsmith"):
                return [other, present] if is_training else [present, other]
    return [present]


def _lifted(tree: Tree[Replayer]) -> tuple[Lifted, tuple[Any, ...]]:
    """The lifted Module, and the examples that it took.

    Images are tried first: on a matrix, state for each channel looks the same as state for the last axis.
    """
    sizes = {int(np.prod(tree.adapter.shape_of(member.tensor))) for _, member in tree.members()} - {0, 1}
    for size in sizes if len(sizes) == 1 else ():
        batch, height, width = [other for other in (2, 3, 5, 7) if other != size][:3]
        for shape in ((batch, size, height, width), (batch, size, width), (batch, height, width, size)):
            examples = (np.random.default_rng(0).normal(size=shape).astype(np.float32),)
            with suppress(GradsmithError):
                return lift_with_state(tree.model, examples), examples
    return lift_with_state(tree.model, ()), ()


def _combined(name: str, modes: list[Op[...]], state: list[str], is_training: bool) -> Op[...]:
    """One op under this name. With two `modes`, it has the option `training`, with this default."""
    declared = {key: one for op in modes for key, one in read_signature(op).parameters.items()}
    if len(modes) > 1:
        declared[MODE] = inspect.Parameter(MODE, inspect.Parameter.KEYWORD_ONLY, default=is_training)
    signature = inspect.Signature(sorted(declared.values(), key=lambda one: (one.kind, one.name in state)))

    def function(*args: Any, **options: Any) -> Any:
        given = signature.bind(*args, **options).arguments
        op = modes[len(modes) > 1 and given[MODE]]
        return op(**{key: given[key] for key in read_signature(op).parameters})

    function.__name__ = function.__qualname__ = name
    function.__doc__ = modes[0].__doc__
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {}
    return Op(function, widen=modes[0]._definition.widens)


def _function_name(name: str, modes: list[Op[...]]) -> str:
    """The class's name in snake case, unless the class or a parameter of its call would hide that."""
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()
    return (
        f"{snake}_op"
        if snake == name or any(snake in read_signature(op).parameters for op in modes)
        else snake
    )
