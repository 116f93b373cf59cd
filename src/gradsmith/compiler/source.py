"""Prints a graph as Python source, in the words of any framework."""

import ast
import itertools
import keyword
import linecache
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any, NamedTuple

from gradsmith.compiler.graph import Graph, Node, walk
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.compiler.simplify import lower

_PLACEHOLDERS = ("a", "b", "c", "frame")
# An expression gets a variable of its own when it grows past this many operations.
_INLINE_LIMIT = 4

OPERATORS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-a",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "eq": "a == b",
    "ne": "a != b",
    "and": "a & b",
    "or": "a | b",
    "not": "~a",
}
# For a dialect whose source can call a helper of this name.
REDUCED = {name: f"reduced({name!r}, a, b, c, frame)" for name in ("sum", "amax")}


@dataclass(frozen=True, eq=False)
class Dialect:
    """A back end's spelling of the primitives. It needs every basic primitive, and may have any composite."""

    # A primitive -> an expression in `a`, `b` and `c`, its arguments. For a reduction, `b` is its axes, `c`
    # its group or None, and `frame` a tuple with the `outline` of every input.
    templates: Mapping[str, str]
    # An expression in `a`, a Python float, that makes it a value.
    constant: str = "a"
    # An expression in `a`, an input of the graph, from which a reduction learns the graph's shape.
    outline: str = "a.shape"

    @cached_property
    def reserved(self) -> frozenset[str]:
        """The global names that its expressions use."""
        used = {name for text in (*self.templates.values(), self.constant) for name in _names_in(text)}
        return frozenset({*used, "float"}.difference(_PLACEHOLDERS))


class Names:
    """Hands out distinct identifiers, so that a user's name can neither shadow nor inject anything."""

    def __init__(self, reserved: Iterable[str] = ()):
        self._taken = set(reserved)
        self._counters: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"\W", "_", unicodedata.normalize("NFKC", wish)).strip("_")
        stem = stem if stem.isidentifier() else "value"
        name = stem
        while name in self._taken or keyword.iskeyword(name):
            self._counters[stem] += 1
            name = f"{stem}{self._counters[stem]}"
        self._taken.add(name)
        return name


class Listing(NamedTuple):
    """A graph as lines of source."""

    statements: list[str]
    results: list[str]  # an expression for each output


def listing(graph: Graph, dialect: Dialect, parameters: Sequence[str], names: Names) -> Listing:
    """The graph's values as assignments, where its inputs are the variables `parameters`."""
    outputs = lower(graph, dialect.templates).outputs
    order = walk(outputs)
    uses = Counter(outputs)
    for node in order:
        for arg, placeholder in zip(node.args, _PLACEHOLDERS, strict=False):
            uses[arg] += _names_in(dialect.templates[node.op]).count(placeholder)

    expressions: dict[Node, ast.expr] = {
        node: ast.Name(name) for node, name in zip(graph.inputs, parameters, strict=True)
    }
    sizes: Counter[Node] = Counter()
    statements = []
    for node in order:
        if node.op == "const":
            expression = _constant(node, dialect)
            shared = uses[node] > 1 and dialect.constant != "a"
        elif node.args:
            arguments = [expressions[arg] for arg in node.args]
            if node.op in REDUCTIONS:
                frame = [_fill(dialect.outline, [_parse(name)]) for name in parameters]
                arguments += [*(_parse(repr(part)) for part in node.attr), ast.Tuple(frame)]
            expression = _fill(dialect.templates[node.op], arguments)
            sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
            shared = uses[node] > 1 or (sizes[node] >= _INLINE_LIMIT and node not in outputs)
        else:
            continue
        if shared:
            name = names.fresh("mask" if node.is_condition else "t")
            statements.append(f"{name} = {ast.unparse(expression)}")
            expression, sizes[node] = ast.Name(name), 0
        expressions[node] = expression
    return Listing(statements, [ast.unparse(expressions[node]) for node in outputs])


def function(
    graph: Graph, dialect: Dialect, scope: Mapping[str, Any], extra: Sequence[str] = ()
) -> Callable[..., Any]:
    """The graph as a function of `extra`, then its inputs. It returns a tuple of outputs, not broadcast."""
    names = Names({*dialect.reserved, *extra})
    name = names.fresh(graph.name)
    parameters = [names.fresh(node.attr) for node in graph.inputs]
    statements, results = listing(graph, dialect, parameters, names)
    body = [*statements, f"return ({', '.join(results)},)"]
    text = "\n    ".join([f"def {name}({', '.join([*extra, *parameters])}):", *body]) + "\n"
    generated: Callable[..., Any] = getattr(load_module(text, scope), name)
    return generated


_serial = itertools.count()


def load_module(text: str, scope: Mapping[str, Any]) -> ModuleType:
    """Runs generated source as a module that tracebacks, and compilers that parse Python, can look up."""
    module = ModuleType(f"gradsmith_generated_{next(_serial)}")
    module.__file__ = filename = f"<{module.__name__}>"
    vars(module).update(scope)
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    exec(compile(text, filename, "exec"), vars(module))
    return module


def _constant(node: Node, dialect: Dialect) -> ast.expr:
    number = _fill(dialect.constant, [_parse(_literal(float(node.attr)))])
    return (
        _fill(dialect.templates["eq" if node.attr else "ne"], [number] * 2) if node.is_condition else number
    )


def _literal(value: float) -> str:
    text = repr(value)
    return f"float('{text}')" if text in ("inf", "-inf", "nan") else text


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


@cache
def _names_in(template: str) -> list[str]:
    return [node.id for node in ast.walk(_parse(template)) if isinstance(node, ast.Name)]


class _Filler(ast.NodeTransformer):
    """Puts arguments in place of a template's `a`, `b` and `c`."""

    def __init__(self, arguments: Sequence[ast.expr]):
        self._arguments = dict(zip(_PLACEHOLDERS, arguments, strict=False))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._arguments.get(node.id, node)


def _fill(template: str, arguments: Sequence[ast.expr]) -> ast.expr:
    filled: ast.expr = _Filler(arguments).visit(_parse(template))
    return filled
