"""The lines of users' code that findings point to, found in tracebacks and in the source."""

import ast
import dis
import inspect
import linecache
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from gradsmith.language.kinds import FRAMEWORKS

# Methods and attributes whose result shares memory with the tensor.
_VIEWS = re.compile(r"data|T|t|view|view_as|reshape|flatten|detach|contiguous|to|float|numpy|\w*_")
_LIBRARIES = frozenset({*FRAMEWORKS, "gradsmith", "contextlib", "functools"})


class SourceLine(NamedTuple):
    """One line of a file. It prints as `file:number`, from the current folder."""

    file: str
    number: int

    def __str__(self) -> str:
        folder = os.getcwd().rstrip(os.sep) + os.sep
        return f"{self.file.removeprefix(folder)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def caller_of(frame: FrameType) -> SourceLine | None:
    """The line that calls `frame`, if that is users' code."""
    caller = frame.f_back
    return SourceLine(caller.f_code.co_filename, caller.f_lineno) if caller and _is_users(caller) else None


def raising(error: BaseException) -> SourceLine | None:
    """The last line of users' code that the error passed."""
    lines = [
        SourceLine(frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if _is_users(frame)
    ]
    return lines[-1] if lines else None


def is_refusal(error: BaseException) -> bool:
    """Whether users' code has raised this on purpose, by `raise` or `assert`."""
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    return _is_users(frame) and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def definition(function: Any) -> SourceLine | None:
    return _line(function, lambda tree: [tree])


def returning(function: Any) -> SourceLine | None:
    """The last `return` of a function."""
    return _line(
        function, lambda tree: [node for node in _in_order(tree) if isinstance(node, ast.Return)][::-1]
    )


def assigning(function: Any, attribute: str) -> SourceLine | None:
    """The first line of a function that assigns to an attribute of this name."""

    def stores(tree: ast.AST) -> Iterator[ast.AST]:
        for node in _in_order(tree):
            if isinstance(node, ast.Attribute) and node.attr == attribute and isinstance(node.ctx, ast.Store):
                yield node

    return _line(function, stores)


def overwriting(function: Any, what: str) -> SourceLine | None:
    """The first write in place to `what`: "dy", the name of a parameter, or else something that was saved."""

    def writes(tree: Any) -> list[ast.AST]:
        parameters = [one.arg for one in tree.args.args]
        upstream = {"dout"} if "dout" in parameters else set(parameters[1:])
        aliases = upstream if what == "dy" else {what} if what in parameters else set(parameters) - upstream
        certain: list[ast.AST] = []
        possible: list[ast.AST] = []
        for node in _in_order(tree):
            if (target := _written_by(node)) is not None:
                (certain if _root(target) in aliases else possible).append(node)
            elif isinstance(node, ast.Assign):
                names = {
                    one.id for target in node.targets for one in ast.walk(target) if isinstance(one, ast.Name)
                }
                aliases = aliases | names if _root(node.value) in aliases else aliases - names
        return certain or possible

    return _line(function, writes)


def _written_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript() as target]):
            return target
        case ast.Call(func=ast.Attribute(value=target, attr=name)) if name[-1] == "_" != name[0]:
            return target
        case ast.Call(keywords=keywords):
            return next((keyword.value for keyword in keywords if keyword.arg == "out"), None)
    return None


def _root(node: ast.expr) -> str | None:
    """The variable whose memory an expression shares."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Subscript(value=inner) | ast.Attribute(value=inner):
            return _root(inner)
        case ast.Call(func=ast.Attribute(value=inner, attr=name)) if _VIEWS.fullmatch(name):
            return _root(inner)
    return None


def _in_order(tree: ast.AST) -> list[ast.AST]:
    nodes = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
    return sorted(nodes, key=lambda node: getattr(node, "lineno", 0))


def _line(function: Any, choose: Callable[[Any], Iterable[Any]]) -> SourceLine | None:
    """The first node that `choose` finds in the function's tree, or else the function's own line."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    # A framework's own code, such as that of a Sequential, is nothing that the user could mend.
    if code is None or str(getattr(function, "__module__", "")).partition(".")[0] in FRAMEWORKS:
        return None
    tree = _functions_in("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno)
    number = code.co_firstlineno if tree is None else next(iter(choose(tree)), tree).lineno
    return SourceLine(code.co_filename, number)


@lru_cache(maxsize=4)
def _functions_in(text: str) -> dict[int, Any]:
    """The functions of a file, by the line on which their code starts, which is their first decorator's."""
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return {}
    return {
        min([node.lineno, *(one.lineno for one in node.decorator_list)]): node
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }


def _is_users(frame: FrameType) -> bool:
    return is_users_module(str(frame.f_globals.get("__name__")))


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _LIBRARIES and not package.startswith("gradsmith_generated")
