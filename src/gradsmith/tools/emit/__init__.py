"""`gs.emit`."""

import importlib
from typing import Any

from gradsmith.errors import GradsmithError
from gradsmith.runtime.op import Op, definition_of

# Each has a function `module_source`, and imports no framework.
TARGETS = {
    "torch": "gradsmith.frameworks.torch.tools.emitting",
    "triton": "gradsmith.frameworks.torch.tools.gpu_emitting",
    "mindspore": "gradsmith.frameworks.mindspore.tools.emitting",
    "mxnet": "gradsmith.frameworks.mxnet.tools.emitting",
    "jax": "gradsmith.frameworks.jax.tools.emitting",
    "tensorflow": "gradsmith.frameworks.tensorflow.tools.emitting",
    "gradsmith": "gradsmith.tools.emit.definition",
}


def emit(op: Op[...], target: str) -> str:
    """The source of a standalone module that holds the op, as a function of its name and as a layer class.

    `target` is "torch", "triton", "mindspore", "mxnet", "jax" or "tensorflow", and need not be installed.
    "gradsmith" gives the op's definition.
    """
    definition = definition_of(op, "`gs.emit`")
    check_target(target)
    source: str = importlib.import_module(TARGETS[target]).module_source(definition)
    return source


def check_target(target: Any) -> None:
    if not isinstance(target, str) or target not in TARGETS:
        raise GradsmithError(f"There is no target {target!r}.\nChoose one of {', '.join(TARGETS)}.")
