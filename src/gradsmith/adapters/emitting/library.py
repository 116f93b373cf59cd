"""The copier of helpers: it takes functions out of our own modules as text, and so imports no framework.

A copy is cut down to what the op needs. It has no annotations, and for an op without options no loop over
`options.items()`. For an op with one input, a helper named `f_for_one_input` takes the place of `f`.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import resources
from itertools import count
from typing import NamedTuple


class _Statement(NamedTuple):
    """A top-level statement of one of our modules, and the global names that it reads."""

    text: str
    needs: frozenset[str]
    is_import: bool = False
    origin: str = ""  # the module to look in instead, for a name that is imported from one of ours


_FOR_ONE_INPUT = "_for_one_input"


def names_in(module: str) -> Iterable[str]:
    """The names that one of our modules defines or imports."""
    return _statements(module, True).keys()


def excerpt(
    modules: Sequence[str], names: Iterable[str], has_options: bool = True, has_one_input: bool = False
) -> tuple[str, list[str]]:
    """The imports, and the helpers in the order of need, for those of `names` that the modules have.

    The first module that has a name provides it.
    """
    imports: list[str] = []
    helpers: list[str] = []
    taken: dict[str, str] = {}

    def take(module: str, name: str) -> None:
        statement = _statements(module, has_options).get(name)
        if statement is None:
            return
        if has_one_input and (simpler := _statements(modules[0], has_options).get(name + _FOR_ONE_INPUT)):
            module, statement = modules[0], simpler._replace(text=simpler.text.replace(_FOR_ONE_INPUT, ""))
        if statement.origin:
            return take(statement.origin, name)
        if name in taken:
            assert taken[name] == statement.text, f"two helpers are named {name}"
            return
        taken[name] = statement.text
        for needed in sorted(statement.needs):
            take(module, needed)
        texts = imports if statement.is_import else helpers
        if statement.text not in texts:
            texts.append(statement.text)

    for name in sorted(names):
        for module in [module for module in modules if name in names_in(module)][:1]:
            take(module, name)
    return "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))), helpers


def merged(imports: str) -> str:
    """The import statements, with one line for all the names that come from a module."""
    plain, by_module = [], defaultdict(list)
    for line in imports.splitlines():
        origin, _, name = line.partition(" import ")
        if name:
            by_module[origin].append(name)
        else:
            plain.append(line)
    return "\n".join(
        [*plain, *(f"{origin} import {', '.join(names)}" for origin, names in by_module.items())]
    )


def globals_in(code: str) -> frozenset[str]:
    """The global and built-in names that the code uses."""
    return frozenset(node.id for statement in ast.parse(code).body for node in _global_uses(statement))


def renamed(code: str, old: str, new: str) -> str:
    """The code, in which the global, imported or built-in name `old` is called `new`."""
    lines = [line.encode() for line in code.split("\n")]
    body = ast.parse(code).body
    uses = [node for statement in body for node in _global_uses(statement) if node.id == old]
    for node in sorted(uses, key=lambda node: -node.col_offset):
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + new.encode() + line[node.end_col_offset :]
    text = b"\n".join(lines).decode()
    text = re.sub(rf"(?m)^(def|class) {old}\b", rf"\1 {new}", text)
    text = re.sub(rf"(?m)^((from \S+ )?import {old})$", rf"\1 as {old}", text)
    return re.sub(rf"(?m)^((from \S+ )?import \S+ as ){old}$", rf"\g<1>{new}", text)


def _global_uses(statement: ast.stmt) -> Iterator[ast.Name]:
    """The uses of global names. One that a function or class binds anywhere is local all through it."""
    nodes = list(ast.walk(statement))
    local = set()
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
        local |= {getattr(inner, "name", "") for function in functions for inner in function.body}
    return (node for node in nodes if isinstance(node, ast.Name) and node.id not in local)


@cache
def _statements(module: str, has_options: bool) -> dict[str, _Statement]:
    if module.startswith("gradsmith.runtime"):
        raise ImportError(f"An emitted module stands alone, so its helpers cannot use `{module}`.")
    *folders, stem = module.split(".")[1:]
    text = resources.files("gradsmith").joinpath("/".join([*folders, f"{stem}.py"])).read_text("utf-8")
    text = _cut_down(re.sub(r" *# (type: ignore|noqa).*", "", text), has_options)
    lines = text.splitlines()
    found: dict[str, _Statement] = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            found.update(_imported(node))
            continue
        statement = _Statement(_text_of(node, lines), frozenset(name.id for name in _global_uses(node)))
        found.update(dict.fromkeys(_defined(node), statement))
    return found


def _cut_down(text: str, has_options: bool) -> str:
    """The source without annotations and unneeded loops. It edits lines, so that comments stay."""
    lines: list[str | None] = [*text.splitlines()]

    def put(first: int, last: int | None, new: str | None) -> None:
        lines[first - 1 : last] = [new, *[None] * ((last or first) - first)]

    for function in ast.walk(ast.parse(text)):
        # Triton reads its own annotations.
        if not isinstance(function, ast.FunctionDef) or "constexpr" in ast.unparse(function.args):
            continue
        for node in ast.walk(function.args):
            if isinstance(node, ast.arg):
                node.annotation = None
        header = f"{' ' * function.col_offset}def {function.name}({ast.unparse(function.args)}):"
        last = next(i for i in count(function.lineno) if (lines[i - 1] or "").endswith(":"))
        put(function.lineno, last, header)
        for node in ast.walk(function):
            if isinstance(node, ast.AnnAssign) and node.value and (line := lines[node.lineno - 1]):
                lines[node.lineno - 1] = line.replace(f": {ast.unparse(node.annotation)} =", " =", 1)
            elif (
                isinstance(node, ast.For) and not has_options and ast.unparse(node.iter) == "options.items()"
            ):
                put(node.lineno, node.end_lineno, None)
    return "\n".join(line for line in lines if line is not None)


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, _Statement]]:
    package = getattr(node, "module", None) or ""
    origin = package if package.startswith("gradsmith") else ""
    for alias in node.names:
        text = f"{f'from {package} ' if package else ''}import {ast.unparse(alias)}"
        yield alias.asname or alias.name, _Statement(text, frozenset(), True, origin)


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [name.id for name in _global_uses(node) if isinstance(name.ctx, ast.Store)]


def _text_of(node: ast.stmt, lines: Sequence[str]) -> str:
    """A statement's source, with its decorators and the comment above it."""
    start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
    while start and lines[start - 1].startswith("#"):
        start -= 1
    return "\n".join(lines[start : node.end_lineno])
