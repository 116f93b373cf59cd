"""The portable path: loads the source that `cells` writes."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from gradsmith.compiler import source
from gradsmith.frameworks.mindspore import cells, operators, scratch
from gradsmith.frameworks.mindspore.graph.specialise import unique_name
from gradsmith.frameworks.mindspore.tasks import Task

_MODULES = {"ms": ms, "nn": nn, "ops": ops}
_SCOPE = {name: _MODULES.get(name) or getattr(operators, name) for name in cells.GLOBALS}


def load(text: str, scope: Mapping[str, Any]) -> ModuleType:
    """From a real file if possible: without one, MindSpore 2.10 logs an error for each line it compiles."""
    scope = {**_SCOPE, **({} if operators.on_cpu() else operators.UNMENDED), **scope}
    module = ModuleType(unique_name())
    try:
        path = scratch.folder() / f"{module.__name__}.py"
        path.write_text(text, encoding="utf-8")
    except OSError:
        return source.load_module(text, scope)
    vars(module).update(scope, __file__=str(path))
    sys.modules[module.__name__] = module
    exec(compile(text, path, "exec"), vars(module))
    return module


def function(task: Task) -> Callable[..., tuple[Tensor, ...]]:
    """It takes the dtypes of the arithmetic and of the results, then the task's inputs."""
    graph, usage = task.graph, task.usage()
    key = ("mindspore", usage)
    if key not in graph.cache:
        name = source.Names(cells.RESERVED).fresh(graph.name)
        graph.cache[key] = getattr(load(cells.function_source(name, graph, usage), {}), name)
    generated: Callable[..., tuple[Tensor, ...]] = graph.cache[key]
    return generated
