"""`gs.fuse`: the modules of a torch model that an op can compute run on its kernels.

`calls` traces one call of a module, `kernels` makes the op, `trials` verifies and times it, and `forward`
runs it for as long as the module is as `snapshot` saw it.
"""

import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gradsmith.adapters import FUSER, Fuser
from gradsmith.adapters.undo import Undo, uninterrupted
from gradsmith.errors import GradsmithError
from gradsmith.tools.fuse.forward import FusedForward
from gradsmith.tools.fuse.report import FuseReport
from gradsmith.tools.fuse.search import FirstCall, Search
from gradsmith.tools.model.tree import Tree, tree_of


def fuse(model: Any, *args: Any, kwargs: Mapping[str, Any] | None = None) -> FuseReport:
    """Runs the model once, and gives the largest modules that lift a verified, faster forward, in place.

    The report has the fused modules' `names`, and `undo()`.
    """
    tree = tree_of(model, "`gs.fuse`", FUSER)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise GradsmithError(f"`kwargs` is a `{type(kwargs).__name__}`.\nPass a dict of names and values.")
    with Undo() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(np.errstate(all="ignore"))
        tree.adapter.run_eagerly(undo)
        tree.adapter.record_gradients(undo)
        earlier = [vars(module).get("forward") for module in tree.modules.values()]
        earlier = [one for one in earlier if isinstance(one, FusedForward)]
        with Undo() as meanwhile:
            for forward in earlier:
                meanwhile.callback(forward.install)
                forward.remove()
            search = Search(tree, _first_calls(tree, args, kwargs or {}))
    with uninterrupted():
        for forward in earlier:
            forward.remove()
        for one in search.fused:
            one.forward.install()
    return FuseReport(type(model).__name__, search.fused, search.left)


def _first_calls(tree: Tree[Fuser], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, FirstCall]:
    """The arguments that each module first gets. The run leaves the model and its inputs as they were."""
    adapter = tree.adapter
    calls: dict[str, FirstCall] = {}
    # For every call: the module's name, its largest argument, and how often that had been written.
    versions: list[tuple[str, Any, int]] = []
    # Several modules are given the same tensor. The original is kept so that its identity is not used again.
    copies: dict[tuple[int, int], tuple[Any, Any]] = {}

    def copied(value: Any) -> Any:
        if adapter.layout(value) is None:
            return value
        if (key := (id(value), adapter.version_of(value))) not in copies:
            copies[key] = value, adapter.stand_in(value, adapter.needs_gradient(value))
        return copies[key][1]

    def note(name: str, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in calls:
            calls[name] = FirstCall(
                tuple(map(copied, args)), {key: copied(one) for key, one in kwargs.items()}
            )
        tensors = [one for one in (*args, *kwargs.values()) if adapter.layout(one)]
        largest = max(map(adapter.size, tensors), default=0)
        versions.extend(
            (name, one, adapter.version_of(one)) for one in tensors if adapter.size(one) == largest
        )
        return real(*args, **kwargs)

    with Undo() as undo:
        adapter.keep_generator(undo)
        adapter.isolate(list(tree.modules.values()), undo)
        for name, module in tree.modules.items():
            adapter.intercept_forward(module, partial(note, name), undo)
        tree.model(*map(adapter.scratch, args), **{key: adapter.scratch(one) for key, one in kwargs.items()})
    overwritten = {name for name, tensor, version in versions if adapter.version_of(tensor) != version}
    return {name: call._replace(is_overwritten=name in overwritten) for name, call in calls.items()}
