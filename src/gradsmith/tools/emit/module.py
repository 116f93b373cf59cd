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
from gradsmith.tools.lift import Lifted, lift_with_state
from gradsmith.tools.model.tree import Tree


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
    adapter, name = tree.adapter, type(tree.model).__name__
    present, examples = _lifted(tree)
    modes = [present]
    is_training = adapter.is_training(tree.model)
    with Undo() as undo:
        for module in tree.modules.values():
            undo.callback(adapter.set_training, module, adapter.is_training(module))
            adapter.set_training(module, not is_training)
        try:
            other = lift_with_state(tree.model, examples)
        except GradsmithError as error:
            words = ("training", "eval") if is_training else ("eval", "training")
            warn(f"The class always acts as `{name}` does in {words[0]} mode. In {words[1]} mode, {error}")
        else:
            if emit(other.op, "gradsmith") != emit(present.op, "gradsmith"):
                modes = [other, present] if is_training else [present, other]
    used = {key: value for one in modes for key, value in one.state.items()}
    op = _combined(_snake_case(name), [one.op for one in modes], [one.input for one in used.values()])
    # In each call, the data is the first input.
    rank = np.ndim(examples[0]) if examples else None
    state = []
    for (path, *_), member in tree.members():
        values, dtype = adapter.values_of(member.tensor), adapter.dtype_of(member.tensor)
        one = Owned(path, values, dtype, member.is_parameter, member.trainable, member.persistent)
        if path in used:
            one = one._replace(input=used[path].input, shape=used[path].shape)
            if one.shape and len(one.shape) == rank and max(one.shape) == values.size:
                one = one._replace(axis=one.shape.index(values.size))
        state.append(one)
    emitter = emitter_for(target)
    return emitter.write(Draft(op._definition, emitter.helpers, DropIn(name, state)))


def _lifted(tree: Tree[Replayer]) -> tuple[Lifted, tuple[Any, ...]]:
    """Images come first: on a matrix, state for each channel looks the same as state for the last axis."""
    sizes = {int(np.prod(tree.adapter.shape_of(member.tensor))) for _, member in tree.members()} - {0, 1}
    for size in sizes if len(sizes) == 1 else ():
        batch, height, width = [other for other in (2, 3, 5, 7) if other != size][:3]
        for shape in ((batch, size, height, width), (batch, size, width)):
            examples = (np.random.default_rng(0).normal(size=shape).astype(np.float32),)
            with suppress(GradsmithError):
                return lift_with_state(tree.model, examples), examples
    return lift_with_state(tree.model, ()), ()


def _combined(name: str, modes: list[Op[...]], state: list[str]) -> Op[...]:
    """One op under this name. With two, for eval and for training, the option `training` chooses."""
    declared = {key: one for op in modes for key, one in read_signature(op).parameters.items()}
    if len(modes) > 1:
        declared[MODE] = inspect.Parameter(MODE, inspect.Parameter.KEYWORD_ONLY, default=False)
    signature = inspect.Signature(sorted(declared.values(), key=lambda one: (one.kind, one.name in state)))

    def function(*args: Any, **options: Any) -> Any:
        given = signature.bind(*args, **options).arguments
        op = modes[len(modes) > 1 and given[MODE]]
        return op(**{key: given[key] for key in read_signature(op).parameters})

    function.__name__ = function.__qualname__ = name
    function.__doc__ = modes[0].__doc__
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {}
    return Op(function)


def _snake_case(name: str) -> str:
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()
    return f"{snake}_op" if snake == name else snake
