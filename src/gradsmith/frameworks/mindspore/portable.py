"""The portable path: the source that `cells` writes, loaded as functions."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from gradsmith.compiler import source
from gradsmith.compiler.differentiate import Usage
from gradsmith.compiler.graph import Graph
from gradsmith.compiler.memo import per_graph
from gradsmith.frameworks.mindspore import cells, operators, scratch

_MODULES = {"ms": ms, "nn": nn, "ops": ops}
_SCOPE = {name: _MODULES.get(name) or getattr(operators, name) for name in cells.GLOBALS}


def load(text: str, scope: Mapping[str, Any]) -> ModuleType:
    """The source as a module. Without a file, MindSpore 2.10 logs an error for each compiled line."""
    scope = {**_SCOPE, **({} if operators.on_cpu() else operators.UNMENDED), **scope}
    module = ModuleType(scratch.unique_name())
    try:
        path = scratch.folder() / f"{module.__name__}.py"
        path.write_text(text, encoding="utf-8")
    except OSError:
        return source.load_module(text, scope)
    vars(module).update(scope, __file__=str(path))
    sys.modules[module.__name__] = module
    exec(compile(text, path, "exec"), vars(module))
    return module


@per_graph
def function(graph: Graph, usage: Usage) -> Callable[..., tuple[Tensor, ...]]:
    """The graph as a function of the compute dtype, the results' dtype, and then the graph's inputs."""
    name = source.Names(cells.RESERVED).fresh(graph.name)
    generated: Callable[..., tuple[Tensor, ...]] = getattr(
        load(cells.function_source(name, graph, usage), {}), name
    )
    return generated
