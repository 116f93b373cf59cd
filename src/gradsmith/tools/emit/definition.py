"""The target "gradsmith" of `gs.emit`: an op as a short definition in our language, with its nested rules."""

import ast
import re
from collections import Counter
from collections.abc import Sequence

from gradsmith.adapters.emitting import emitter
from gradsmith.adapters.emitting.draft import Draft, block, literal
from gradsmith.adapters.emitting.options import NUMBER, Variant
from gradsmith.compiler.extents import ALL_BUT_FIRST
from gradsmith.compiler.formula import Formula, operands_of
from gradsmith.compiler.graph import Node, walk
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.compiler.simplify import simplify
from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.language.maths.reductions import mean_by_first_axis
from gradsmith.language.scans import AXIS
from gradsmith.runtime.explain import LANGUAGE

_TEMPLATES = {
    **{name: re.sub(r"^(?!abs)(?=\w+\()", "gs.", text) for name, text in LANGUAGE.templates.items()},
    "stop_gradient": "gs.stop_gradient(a)",
    "surrogate": "gs.surrogate(a, b)",
}
# Primitives that the language has no word for. `gs.lift` gives `fmod`.
_WRITTEN_OUT = {
    "spread": """@gs.op
def {0}(value, like):
    return value""",
    "fmod": """@gs.op
def {0}(a, b):
    size = abs(a) % abs(b)
    return gs.where((a < 0) | (1 / a < 0), -size, size)


@{0}.grad
def {0}_rule(dy, a, b):
    return dy, dy * gs.round(({0}(a, b) - a) / b)""",
}
# A longer expression gets a variable of its own.
_WIDTH = 45
_MOST_OPS = 200


@emitter
class DefinitionEmitter:
    target, rank, helpers = "gradsmith", 100, ()

    def write(self, draft: Draft) -> str:
        return _DefinitionWriter(draft).text()


class _DefinitionWriter:
    """The writer of one definition. It names each nested op when it first meets a call of it."""

    def __init__(self, draft: Draft):
        self._draft = draft
        draft.refuse_parameters({"gs"})
        self._nested: dict[Formula, str] = {}
        self._pending: list[Formula] = []
        self._dy = Names({*draft.signature.defaults, draft.name}).fresh("dy")
        self._imports: set[str] = set()
        self._rule_name = draft.private("rule") if draft.name == "_" else "_"

    def text(self) -> str:
        draft, signature = self._draft, self._draft.signature
        annotations = {name: self._annotation(name) for name in signature.options}
        parts = [draft.function_of(self._value, decorator=self._decorator(), annotations=annotations)]
        if draft.definition.rule is not None:
            rule = draft.by_variant(self._rule)
            parts.append(self._rule_of(draft.name, signature.inputs, signature.options, rule))
        # Writing one nested op may find more.
        nested = [self._nested_op(formula) for formula in self._pending]
        body = "\n\n\n".join([*draft.definitions.values(), *reversed(nested), *parts])
        calls = (node for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Call))
        if any(ast.unparse(call.func) == "abs" for call in calls):
            draft.refuse_parameters({"abs"})
        imports = "from typing import Literal\n\n" * any("Literal" in text for text in annotations.values())
        imports += "\n".join(["import gradsmith as gs", *self._imports])
        return f"{imports}\n\n\n{body}\n"

    def _decorator(self) -> str:
        draft = self._draft
        if draft.scan is None:
            return "gs.op(widen=True)" if draft.definition.widens else "gs.op"
        axis = draft.scan.signature.defaults[AXIS]
        return f"gs.scan(axis={axis})" if axis else "gs.scan"

    def _annotation(self, option: str) -> str:
        """An option's annotation, with which the written op takes the same values as the original."""
        values = self._draft.values(option)
        fixed = [value for value in values if value is not NUMBER and value is not None]
        kinds = ["float"] * (NUMBER in values)
        if fixed:
            is_bool = all(isinstance(value, bool) for value in fixed)
            kinds.append("bool" if is_bool else f"Literal[{', '.join(map(literal, fixed))}]")
        return " | ".join([*kinds, *["None"] * (None in values)])

    def _value(self, variant: Variant) -> list[str]:
        formula = variant.formula
        draws = [draw.leaf for draw in formula.noise]
        return self._body(formula.values, _parameter_names(formula), formula, draws, formula.is_tuple)

    def _rule(self, variant: Variant) -> list[str]:
        formula, rule = variant.formula, variant.formula.rule
        known = _parameter_names(formula)
        # A rule's first draws are those of its op.
        draws = rule.operands[len(known) :]
        return self._body(rule.gradients, {**known, **self._dys(formula, formula.is_tuple)}, formula, draws)

    def _dys(self, formula: Formula, is_tuple: bool) -> dict[Node, str]:
        return {dy: f"{self._dy}[{i}]" if is_tuple else self._dy for i, dy in enumerate(formula.rule.dys)}

    def _nested_names(self, formula: Formula) -> dict[Node, str]:
        """The names of a nested op's parameters, on which its definition and its calls must agree."""
        names = Names({"gs", "abs", self._dy, self._draft.name})
        return {node: names.fresh(node.attr) for node in formula.leaves}

    def _nested_op(self, formula: Formula) -> str:
        """The source of a nested op and its rule. Its caller draws its noise, and passes that as inputs."""
        name, rule, known = self._nested[formula], formula.rule, self._nested_names(formula)
        noise = [draw.leaf for draw in formula.noise]
        inputs = [known[node] for node in (*formula.inputs, *noise)]
        options = [known[node] for node in formula.options]
        keywords = ["*", *(f"{option}: float" for option in options)] if options else []
        value = self._body(formula.values, known, formula, [])
        results, draws = [*rule.gradients, *[None] * len(noise)], rule.operands[len(known) :]
        gradients = self._body(results, {**known, **self._dys(formula, len(rule.dys) > 1)}, formula, draws)
        op = "\n".join(block(f"def {name}({', '.join([*inputs, *keywords])})", value, "gs.op"))
        return f"{op}\n\n\n{self._rule_of(name, inputs, options, gradients)}"

    def _rule_of(self, name: str, inputs: Sequence[str], options: Sequence[str], body: list[str]) -> str:
        parameters = [self._dy, *inputs, *(["*", *options] if options else [])]
        return "\n".join(block(f"def {self._rule_name}({', '.join(parameters)})", body, f"{name}.grad"))

    def _body(
        self,
        results: Sequence[Node | None],
        known: dict[Node, str],
        formula: Formula,
        draws: Sequence[Node],
        is_tuple: bool = False,
    ) -> list[str]:
        """Statements that return the results. They keep each nested op and each stopped gradient."""
        known = dict(known)
        names = Names({*known.values(), *self._draft.signature.defaults, self._draft.name})
        lines = []
        for node in draws:
            expression = self._draw(node, formula, known)
            known[node] = names.fresh("noise")
            lines.append(f"{known[node]} = {expression}")
        roots = [node for node in results if node is not None]
        order = walk(roots, _arguments)
        uses = Counter([*roots, *(arg for node in order for arg in _arguments(node))])
        for node in order:
            if (constant := _folded(node)) is not None:
                known[node] = literal(constant.attr)
            elif node.args:
                known[node] = text = ast.unparse(ast.parse(self._expression(node, known)))
                if uses[node] > 1 or (len(text) > _WIDTH and node not in roots):
                    known[node] = names.fresh("mask" if node.is_condition else "t")
                    lines.append(f"{known[node]} = {text}")
        returned = ", ".join("None" if node is None else known[node] for node in results)
        return [*lines, f"return ({returned},)" if is_tuple and len(results) == 1 else f"return {returned}"]

    def _draw(self, node: Node, formula: Formula, known: dict[Node, str]) -> str:
        like = next((draw.like for draw in formula.noise if draw.leaf is node), None)
        if like is None or like.issuperset(formula.inputs):
            return "gs.uniform()"
        # A nested op drew it, in the shape of its own inputs.
        shaping = [name for leaf, name in known.items() if leaf in like and leaf not in formula.options]
        given = shaping or ["0"]
        parameters = [f"x{position}" for position in range(len(given))]
        name = self._draft.define_function("noise_like", parameters, ["return gs.uniform()"], "gs.op")
        return f"{name}({', '.join(given)})"

    def _expression(self, node: Node, known: dict[Node, str]) -> str:
        given = [f"({known[arg]})" for arg in _arguments(node)]
        if node.op == "call":
            return self._call(node.attr, given)
        if node.op == "result":
            return f"{given[0]}[{node.attr}]"
        if node.op in REDUCTIONS:
            return self._reduction(node, given)
        if node.op == "nearest":
            return f"gs.nearest({given[0]}, [{', '.join(given[1:])}])"
        if node.op in _WRITTEN_OUT:
            name = self._draft.define(node.op, _WRITTEN_OUT[node.op].format)
            return f"{name}({', '.join(given)})"
        template = _TEMPLATES[node.op]
        if not template.startswith("gs.") and all(map(_folded, node.args)):
            # Python would work it out itself, in float64, and raise on a division by zero.
            given[0] = f"gs.stop_gradient{given[0]}"
        return re.sub(r"\b[abc]\b", lambda found: given["abc".index(found[0])], template)

    def _reduction(self, node: Node, given: list[str]) -> str:
        axes, group = node.attr
        if axes == ALL_BUT_FIRST:
            if node.op != "mean":
                raise GradsmithError(
                    f"`{self._draft.name}` cannot be written out: it calls the `vjp` of a mean over "
                    f"{axes} axes.\nKeep its own definition, or emit it for a framework."
                )
            name = mean_by_first_axis.__name__
            self._draft.refuse_parameters({name})
            self._imports.add(f"from {mean_by_first_axis.__module__} import {name}")
            return f"{name}({given[0]})"
        runs = f"{axes[0] if axes and len(axes) == 1 else axes}" + (f", group={group}" if group else "")
        if len(given) == 1:
            return f"gs.{node.op}({given[0]}, {runs})"
        # Only a `vjp` reduces one value over the runs of another. An `amax` of that kind is of 0s and 1s.
        name = self._draft.define_function("sum", ["x"], [f"return gs.sum(x, {runs})"], "gs.op")
        total = f"{name}.vjp({', '.join(given)})[0]"
        return total if node.op == "sum" else f"gs.minimum({total}, 1.0)"

    def _call(self, formula: Formula, given: list[str]) -> str:
        if formula not in self._nested:
            if len(self._nested) == _MOST_OPS:
                raise GradsmithError(
                    f"`{self._draft.name}` cannot be written out: it and its rules call more than "
                    f"{_MOST_OPS} different ops.\nKeep its own definition, or emit it for a framework."
                )
            wish = formula.name if formula.name.isidentifier() else "op"
            self._nested[formula] = self._draft.private(wish)
            self._pending.append(formula)
        parameters = list(self._nested_names(formula).values())
        first, last = len(formula.inputs), len(formula.inputs) + len(formula.options)
        options = [f"{parameters[position]}={given[position]}" for position in range(first, last)]
        return f"{self._nested[formula]}({', '.join([*given[:first], *given[last:], *options])})"


def _parameter_names(formula: Formula) -> dict[Node, str]:
    return {node: node.attr for node in (*formula.inputs, *formula.options)}


def _arguments(node: Node) -> Sequence[Node]:
    """The arguments to write: not a call's values, which the nested op holds, and none twice."""
    if node.op in REDUCTIONS:
        return list(dict.fromkeys(node.args))
    return operands_of(node) if node.op == "call" else node.args


def _folded(node: Node) -> Node | None:
    """The constant that the node is, in every dtype."""
    simpler = node if node.leaves else simplify([node])[0]
    return simpler if simpler.op == "const" else None
