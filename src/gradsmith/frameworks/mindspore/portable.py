"""The portable path: loads the source that `cells` writes."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from gradsmith.compiler import source
from gradsmith.frameworks.mindspore import cells, operators
from gradsmith.frameworks.mindspore.tasks import Task

_MODULES = {"ms": ms, "nn": nn, "ops": ops}
_SCOPE = {name: _MODULES.get(name) or getattr(operators, name) for name in cells.GLOBALS}


def load(text: str, scope: Mapping[str, Any]) -> ModuleType:
    return source.load_module(text, {**_SCOPE, **scope})


def function(task: Task) -> Callable[..., tuple[Tensor, ...]]:
    """It takes the dtypes of the arithmetic and of the results, then the task's inputs."""
    graph, usage = task.graph, task.usage()
    key = ("mindspore", usage)
    if key not in graph.cache:
        name = source.Names(cells.RESERVED).fresh(graph.name)
        graph.cache[key] = getattr(load(cells.function_source(name, graph, usage), {}), name)
    generated: Callable[..., tuple[Tensor, ...]] = graph.cache[key]
    return generated
