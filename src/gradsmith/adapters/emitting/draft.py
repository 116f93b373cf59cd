"""The draft of an emitted module: a function named as the op, its formulas, and the helpers they need."""

import builtins
import inspect
import keyword
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from gradsmith.adapters.emitting.drop_in import DropIn
from gradsmith.adapters.emitting.library import excerpt, globals_in, merged, names_in, renamed
from gradsmith.adapters.emitting.options import NUMBER, Variant, variants
from gradsmith.compiler import extents
from gradsmith.compiler.program import Program
from gradsmith.compiler.source import Names
from gradsmith.errors import GradsmithError
from gradsmith.language.definition import Definition
from gradsmith.language.signature import REQUIRED
from gradsmith.language.value import as_float

# The roles of the definitions that hold the op's own arithmetic.
_FORMULAS = ("forward", "backward", "slopes")


class Draft:
    """An emitted module that is being written: it collects private definitions, and keeps all names apart.

    An emitter defines a runner for each variant, which is the private function that computes it, and then
    asks for the text. `helpers` names modules of ours, from which the draft copies what its code reads.
    """

    def __init__(self, definition: Definition, helpers: Sequence[str], drop_in: DropIn | None = None):
        self.drop_in = drop_in
        # The module of a scan holds its step.
        self.scan = None if definition.step is definition else definition
        self.definition = definition.step
        self.signature = definition.step.signature
        self.variants = variants(definition)
        self.has_noise = any(variant.program.noise for variant in self.variants)
        self.reduces = any(variant.program.reduces for variant in self.variants)
        is_usable = definition.name.isidentifier() and not keyword.iskeyword(definition.name)
        self.name = definition.name if is_usable else Names().fresh(definition.name)
        # Then no gradient needs a sum, and no result a wider dtype. After a reduction, even one input's does.
        self.has_one_input = len(self.signature.inputs) == 1 and not self.reduces
        self._helpers = (*helpers, extents.__name__) if self.reduces else helpers
        self._globals = {name for module in self._helpers for name in names_in(module)}
        self._taken = {self.name, *self.signature.defaults}
        self.exported = [self.name]
        self.definitions: dict[str, str] = {}
        self.setup: list[str] = []  # statements to run once everything is defined
        self._formulas: set[str] = set()
        self._by_body: dict[str, str] = {}

    def values(self, option: str) -> list[Any]:
        """The values of an option that the module holds."""
        return list(dict.fromkeys(variant.options[option] for variant in self.variants))

    def private(self, wish: str) -> str:
        """A new global name. It starts with an underscore, which those from `names` never do."""
        name = stem = f"_{wish.strip('_') or 'op'}"
        serial = 1
        while name in self._taken or name in self._globals:
            serial += 1
            name = f"{stem}{serial}"
        self._taken.add(name)
        return name

    def names(self, *reserved: str) -> Names:
        """A supply of names for the locals of a private function."""
        return Names({*self._globals, *reserved})

    def define(self, role: str, write: Callable[[str], str]) -> str:
        """Adds what `write` gives for a name, and returns the name. Variants share equal definitions."""
        key = write("_")
        if key not in self._by_body:
            name = self._by_body[key] = self.private(f"{self.name}_{role}")
            self.definitions[name] = re.sub(r"(?m) +$", "", write(name)).rstrip()
            if role.removesuffix("_kernel") in _FORMULAS:
                self._formulas.add(name)
        return self._by_body[key]

    def define_function(
        self, role: str, parameters: Iterable[str], body: Sequence[str], decorator: str = ""
    ) -> str:
        listed = ", ".join(parameters)
        return self.define(role, lambda name: "\n".join(block(f"def {name}({listed})", body, decorator)))

    def function(
        self, runner: Callable[["Draft", Program], str], *, extra: Sequence[str] = (), decorator: str = ""
    ) -> str:
        """The public function. `runner` defines a function of the inputs, run-time options and `extra`."""

        def call(variant: Variant) -> list[str]:
            arguments = ", ".join([*self.signature.inputs, *variant.scalars, *extra])
            return [f"return {runner(self, variant.program)}({arguments})"]

        return self.function_of(call, extra=extra, decorator=decorator)

    def function_of(
        self,
        body: Callable[[Variant], list[str]],
        *,
        extra: Sequence[str] = (),
        decorator: str = "",
        annotations: Mapping[str, str] | None = None,
    ) -> str:
        self.refuse_parameters({*extra, "ValueError"})
        self.refuse_name({"__all__"})
        options = [self.parameter(name, (annotations or {}).get(name)) for name in self.signature.options]
        options += [f"{name}=None" for name in extra]
        parameters = [*map(self.parameter, self.signature.inputs), *(["*", *options] if options else [])]
        text = inspect.cleandoc(self.definition.op.__doc__ or "")
        lines = [*(docstring(text) if text else []), *self.by_variant(body)]
        return "\n".join(block(f"def {self.name}({', '.join(parameters)})", lines, decorator))

    def by_variant(self, body: Callable[[Variant], list[str]]) -> list[str]:
        """Statements that run the body for the options' values, or raise if the module lacks those."""
        bodies = [body(variant) for variant in self.variants]
        branches = [block(f"if {self._test(variant)}", bodies[i]) for i, variant in enumerate(self.variants)]
        if self._covers_every_value():
            is_same = all(lines == bodies[0] for lines in bodies)
            return bodies[0] if is_same else [*chain(*branches[:-1]), *bodies[-1]]
        held = "; ".join(
            ", ".join(
                f"{name}={'a number' if value is NUMBER else repr(value)}"
                for name, value in variant.options.items()
                if self.values(name) != [NUMBER]
            )
            for variant in self.variants
        )
        message = (
            f"This module holds `{self.name}` only for {held}.\nFor another value, emit an op that sets it."
        )
        quoted = [f"    {line!r}" for line in message.splitlines(True)]
        return [*chain(*branches), "raise ValueError(", *quoted, ")"]

    def refuse_reductions(self, target: str, instead: str) -> None:
        if self.reduces:
            raise GradsmithError(
                f"`{self.name}` cannot be emitted for {target}: it has a reduction.\n"
                f"{instead}, or take the statistic outside the op and pass it as an input."
            )

    def refuse_parameters(self, needed: Collection[str]) -> None:
        self.refuse_name(needed, *self.signature.defaults)

    def refuse_name(self, needed: Collection[str], *others: str) -> None:
        for name in (self.name, *others):
            if name in needed:
                raise GradsmithError(
                    f"`{self.name}` cannot be emitted: it uses the name `{name}`, which the module needs for "
                    f"something else.\nRename that in the op."
                )

    def text(self, title: str, public: Sequence[str]) -> str:
        """The whole module: the formulas, then `public`, and then what runs them."""
        setup = "\n".join(dict.fromkeys(self.setup))
        needed = globals_in("\n".join([*self.definitions.values(), setup]))
        needed |= globals_in("\n".join(public)).difference(self.exported)
        has_options = any(variant.scalars for variant in self.variants)
        imports, helpers = excerpt(self._helpers, needed, has_options, self.has_one_input)
        formulas = [text for name, text in self.definitions.items() if name in self._formulas]
        others = [text for name, text in self.definitions.items() if name not in self._formulas]
        first, last = "\n\n\n".join(formulas), "\n\n\n".join([*others, *helpers, setup]).strip()
        # The public names are not ours to choose, so a helper or a built-in of the same name gives way.
        for name in sorted(globals_in(f"{first}\n{last}").intersection(self.exported)):
            if hasattr(builtins, name):
                imports += f"\nfrom builtins import {name}"
            new = self.private(f"{name}_helper")
            imports, first, last = (renamed(part, name, new) for part in (imports, first, last))
        header = f'"""`{self.name}` {title}, generated by gradsmith."""'
        exported = "__all__ = [" + ", ".join(f'"{name}"' for name in sorted(self.exported)) + "]"
        return (
            "\n\n\n".join(
                filter(None, [f"{header}\n\n{merged(imports)}\n\n{exported}", first, *public, last])
            )
            + "\n"
        )

    def _covers_every_value(self) -> bool:
        """Whether no value of an option needs refusing here. A helper refuses whatever is no number."""
        values = [self.values(name) for name in self.signature.options]
        return all(NUMBER in held for held in values) and len(self.variants) == math.prod(map(len, values))

    def _test(self, variant: Variant) -> str:
        tests = []
        for name, value in variant.options.items():
            if value is NUMBER:
                others = (other for other in self.values(name) if other is not NUMBER)
                tests += [_comparison(name, other, "is not", "!=") for other in others]
            else:
                tests.append(_comparison(name, value, "is", "=="))
        return " and ".join(tests)

    def parameter(self, name: str, annotation: str | None = None) -> str:
        """One of the op's parameters as a signature declares it, with its default."""
        default = self.signature.defaults[name]
        declared, equals = (name, "=") if annotation is None else (f"{name}: {annotation}", " = ")
        if default is REQUIRED:
            return declared
        if self.scan and name in self.signature.states:
            return f"{name}=gs.State({literal(default)})"
        if isinstance(default, numbers.Real | str | None) or getattr(default, "shape", None) == ():
            return f"{declared}{equals}{literal(default)}"
        raise GradsmithError(
            f"`{self.name}` cannot be emitted: the default of `{name}` is a `{type(default).__name__}`.\n"
            f"Give it a number as its default, or none."
        )


def block(header: str, body: Iterable[str], decorator: str = "") -> list[str]:
    decorators = [f"@{decorator}"] if decorator else []
    return [*decorators, f"{header}:", *(line and f"    {line}" for line in body)]


def docstring(text: str) -> list[str]:
    """Lines that hold the text as text, whatever is in it."""
    escaped = "".join(
        character
        if character == "\n" or (character.isprintable() and character != "\\")
        else repr(character)[1:-1]
        for character in text
    )
    escaped = re.sub(r'"(?="|\Z)', r'\\"', escaped)
    return f'"""{escaped}{chr(10) if chr(10) in escaped else ""}"""'.split("\n")


def literal(value: Any) -> str:
    """A number, bool, str or None as source. It reads no name, since the op's own could hide it."""
    if hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, str | int):
        # As the plain type: a member of an enumeration has another `repr`.
        return str.__repr__(value) if isinstance(value, str) else repr(int(value))
    number = as_float(value)
    return "(1e999 - 1e999)" if math.isnan(number) else repr(number).replace("inf", "1e999")


def _comparison(option: str, value: Any, identity: str, equality: str) -> str:
    return f"{option} {identity if value is None or isinstance(value, bool) else equality} {literal(value)}"
