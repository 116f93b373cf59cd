"""The target `gradsmith`: an op as a short definition in our own language, nested rules included."""

import ast
import re
from collections import Counter
from collections.abc import Sequence

from gradsmith.adapters.emitting.module import Module, block, literal
from gradsmith.adapters.emitting.options import NUMBER, Variant
from gradsmith.compiler.formula import Formula
from gradsmith.compiler.graph import Node, walk
from gradsmith.compiler.simplify import simplify
from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.language.definition import Definition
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
def _(dy, a, b):
    return dy, dy * gs.round(({0}(a, b) - a) / b)""",
}
# A longer expression gets a variable of its own.
_WIDTH = 45
_MOST_OPS = 200


def module_source(definition: Definition) -> str:
    return _Writer(definition).text()


class _Writer:
    def __init__(self, definition: Definition):
        self._module = module = Module(definition)
        module.refuse_parameters({"gs"})
        self._nested: dict[Formula, str] = {}
        self._pending: list[Formula] = []
        self._dy = Names({*module.signature.defaults, module.name}).fresh("dy")

    def text(self) -> str:
        module, signature = self._module, self._module.signature
        annotations = {name: self._annotation(name) for name in signature.options}
        parts = [module.function_of(self._value, decorator="gs.op", annotations=annotations)]
        if module.definition.rule is not None:
            parts.append(
                self._rule_of(module.name, signature.inputs, signature.options, module.by_variant(self._rule))
            )
        # Writing one nested op may find more.
        nested = [self._nested_op(formula) for formula in self._pending]
        body = "\n\n\n".join([*module.definitions.values(), *reversed(nested), *parts])
        if any(
            isinstance(node, ast.Call) and ast.unparse(node.func) == "abs"
            for node in ast.walk(ast.parse(body))
        ):
            module.refuse_parameters({"abs"})
        imports = "from typing import Literal\n\n" * any("Literal" in text for text in annotations.values())
        return f"{imports}import gradsmith as gs\n\n\n{body}\n"

    def _annotation(self, option: str) -> str:
        """It keeps an int a run-time scalar, and lets the definition be emitted with the same options."""
        values = self._module.values(option)
        fixed = [value for value in values if value is not NUMBER and value is not None]
        kinds = ["float"] * (NUMBER in values)
        if fixed:
            is_bool = all(isinstance(value, bool) for value in fixed)
            kinds.append("bool" if is_bool else f"Literal[{', '.join(map(literal, fixed))}]")
        return " | ".join([*kinds, *["None"] * (None in values)])

    def _value(self, variant: Variant) -> list[str]:
        formula = variant.formula
        known = self._own_names(variant)
        return self._body([formula.value], known, formula, [draw.leaf for draw in formula.noise])

    def _rule(self, variant: Variant) -> list[str]:
        formula, rule = variant.formula, variant.formula.rule
        known = {**self._own_names(variant), rule.dy: self._dy}
        # A rule's first draws are those of its op.
        return self._body(rule.gradients, known, formula, rule.operands[len(known) - 1 :])

    def _own_names(self, variant: Variant) -> dict[Node, str]:
        return {node: node.attr for node in (*variant.formula.inputs, *variant.formula.options)}

    def _nested_op(self, formula: Formula) -> str:
        """Its noise comes as further inputs, since its caller has drawn that."""
        name, rule, names = (
            self._nested[formula],
            formula.rule,
            Names({"gs", "abs", self._dy, self._module.name}),
        )
        known = {node: names.fresh(node.attr) for node in formula.leaves}
        noise = [draw.leaf for draw in formula.noise]
        inputs = [known[node] for node in (*formula.inputs, *noise)]
        options = [known[node] for node in formula.options]
        keywords = ["*", *(f"{option}: float" for option in options)] if options else []
        value = self._body([formula.value], known, formula, [])
        gradients = self._body(
            [*rule.gradients, *[None] * len(noise)],
            {**known, rule.dy: self._dy},
            formula,
            rule.operands[len(known) :],
        )
        op = "\n".join(block(f"def {name}({', '.join([*inputs, *keywords])})", value, "gs.op"))
        return f"{op}\n\n\n{self._rule_of(name, inputs, options, gradients)}"

    def _rule_of(self, name: str, inputs: Sequence[str], options: Sequence[str], body: list[str]) -> str:
        parameters = [self._dy, *inputs, *(["*", *options] if options else [])]
        return "\n".join(block(f"def _({', '.join(parameters)})", body, f"{name}.grad"))

    def _body(
        self, results: Sequence[Node | None], known: dict[Node, str], formula: Formula, draws: Sequence[Node]
    ) -> list[str]:
        """Nothing is lowered: each call of a rule, and each stopped gradient, must stay as it is."""
        known = dict(known)
        names = Names({*known.values(), *self._module.signature.defaults, self._module.name})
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
        return [*lines, f"return {', '.join('None' if node is None else known[node] for node in results)}"]

    def _draw(self, node: Node, formula: Formula, known: dict[Node, str]) -> str:
        like = next((draw.like for draw in formula.noise if draw.leaf is node), None)
        if like is None or like.issuperset(formula.inputs):
            return "gs.uniform()"
        # A nested op drew it, in the shape of its own inputs.
        given = [name for leaf, name in known.items() if leaf in like and leaf not in formula.options] or [
            "0"
        ]
        parameters = [f"x{position}" for position in range(len(given))]
        name = self._module.define_function("noise_like", parameters, ["return gs.uniform()"], "gs.op")
        return f"{name}({', '.join(given)})"

    def _expression(self, node: Node, known: dict[Node, str]) -> str:
        given = [f"({known[arg]})" for arg in _arguments(node)]
        if node.op == "call":
            return self._call(node.attr, given)
        if node.op in _WRITTEN_OUT:
            name = self._module.define(node.op, _WRITTEN_OUT[node.op].format)
            return f"{name}({', '.join(given)})"
        template = _TEMPLATES[node.op]
        if not template.startswith("gs.") and all(map(_folded, node.args)):
            # Python would work it out itself, in float64, and raise on a division by zero.
            given[0] = f"gs.stop_gradient{given[0]}"
        return re.sub(r"\b[abc]\b", lambda found: given["abc".index(found[0])], template)

    def _call(self, formula: Formula, given: list[str]) -> str:
        if formula not in self._nested:
            if len(self._nested) == _MOST_OPS:
                raise GradsmithError(
                    f"`{self._module.name}` cannot be written out: it and its rules call more than "
                    f"{_MOST_OPS} different ops.\nKeep its own definition, or emit it for a framework."
                )
            self._nested[formula] = self._module.private(
                formula.name if formula.name.isidentifier() else "op"
            )
            self._pending.append(formula)
        names = Names({"gs", "abs", self._dy, self._module.name})
        own = [names.fresh(node.attr) for node in formula.leaves]
        first, last = len(formula.inputs), len(formula.inputs) + len(formula.options)
        options = [f"{own[position]}={given[position]}" for position in range(first, last)]
        return f"{self._nested[formula]}({', '.join([*given[:first], *given[last:], *options])})"


def _arguments(node: Node) -> Sequence[Node]:
    """A call's first argument is its value, which the nested op's own definition holds."""
    return node.args[1:] if node.op == "call" else node.args


def _folded(node: Node) -> Node | None:
    """The constant that the node is, in every dtype."""
    simpler = node if node.leaves else simplify([node])[0]
    return simpler if simpler.op == "const" else None
