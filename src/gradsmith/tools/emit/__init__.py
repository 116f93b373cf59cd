"""`gs.emit`, which writes an op as a standalone module. It finds its targets in the frameworks' folders."""

import importlib
from pathlib import Path
from typing import Any

from gradsmith import frameworks
from gradsmith.adapters.emitting import EMITTERS, Emitter
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.errors import GradsmithError
from gradsmith.language.kinds import framework_of
from gradsmith.runtime.op import Op, definition_of
from gradsmith.tools.emit.definition import DefinitionEmitter

# Importing an emitter's file adds it to EMITTERS.
for _file in Path(frameworks.__file__).parent.glob("*/tools/*emitting.py"):
    importlib.import_module(f"{frameworks.__name__}.{_file.parent.parent.name}.tools.{_file.stem}")
TARGETS = {emitter.target: emitter for emitter in sorted(EMITTERS, key=lambda emitter: emitter.rank)}


def emit(op: Op[...], target: str) -> str:
    """The source of a standalone module that holds the op, as a function of its name and as a layer class.

    `target` is "torch", "triton", "mindspore", "mxnet", "jax" or "tensorflow", and need not be installed.
    "gradsmith" gives the op's definition.
    """
    if isinstance(op, type) or framework_of(type(op)) == "torch":
        raise GradsmithError(
            f"`gs.emit` needs a gradsmith op, and got `{getattr(op, '__name__', type(op).__name__)}`.\n"
            f"Turn hand-written torch code into an op first, with `gs.lift`. Of a layer, pass `layer.op`."
        )
    definition, emitter = definition_of(op, "`gs.emit`"), emitter_for(target)
    if definition.step is not definition and not isinstance(emitter, DefinitionEmitter):
        raise GradsmithError(
            f'The scan `{definition.name}` cannot be emitted for "{target}", which has no loop over time.\n'
            f'Emit `{definition.name}.step` and loop over that, or choose the target "gradsmith".'
        )
    return emitter.write(Draft(definition, emitter.helpers))


def emitter_for(target: Any) -> Emitter:
    if not isinstance(target, str) or target not in TARGETS:
        raise GradsmithError(f"There is no target {target!r}.\nChoose one of {', '.join(TARGETS)}.")
    return TARGETS[target]
