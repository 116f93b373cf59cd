"""Writes the layer class of an emitted module: a plain one, or a drop-in class that owns its state."""

import keyword
import re
from collections.abc import Mapping
from typing import NamedTuple

from gradsmith.adapters.emitting.draft import Draft, block, docstring
from gradsmith.adapters.emitting.drop_in import DropIn, Owned, Ownership
from gradsmith.compiler.source import Names
from gradsmith.language.signature import REQUIRED
from gradsmith.runtime.layers import MODE

# An option with one of these names gets a trailing underscore as an attribute: some base class has it.
_ATTRIBUTES = (
    "apply build call cast compile construct double dtype eval float forward half input name output params "
    "parameters prefix to train trainable training type weights"
)


class LayerStyle(NamedTuple):
    """The way that a framework spells its usual layer class."""

    base: str
    method: str  # its header, with `{}` for the op's inputs
    ownership: Ownership
    # The call for an op with the option `training`, from `{op}` and `{arguments}`.
    in_mode: str = "{op}({arguments}, training=self.training)"
    # The method's further parameter for such an op, where the framework passes the mode in.
    mode_parameter: str = ""
    takes_kwargs: bool = False  # whether `__init__` passes further keywords on to the base class
    # Whether a compiled graph would keep an option's old value, so that assigning one has to be refused.
    is_frozen: bool = True


def layer(draft: Draft, style: LayerStyle) -> str:
    """The class's source. Options are its attributes, and inputs the arguments of its call."""
    follows_mode = MODE in draft.signature.options and set(draft.values(MODE)) == {False, True}
    options = [name for name in draft.signature.options if name != MODE or not follows_mode]
    if draft.drop_in is not None:
        return _owning_layer(draft, style, draft.drop_in, options, follows_mode)
    attributes = {name: f"{name}_" if name in _ATTRIBUTES.split() else name for name in options}
    draft.refuse_parameters({"self", "super"})
    draft.refuse_name(re.findall(r"(\w+)[.(]", f"{style.base} {style.in_mode}"))
    template = style.in_mode if follows_mode else "{op}({arguments})"
    names = Names(re.findall(r"\w+", f"{style.method} {style.in_mode * follows_mode} {draft.name}"))
    inputs = {name: names.fresh(name) for name in draft.signature.inputs}
    arguments = [*inputs.values(), *(f"{name}=self.{attributes[name]}" for name in options)]
    call = template.format(op=draft.name, arguments=", ".join(arguments))
    parameters = ", ".join(inputs[name] + draft.parameter(name).removeprefix(name) for name in inputs)
    if follows_mode and style.mode_parameter:
        parameters += f", {style.mode_parameter}"
    kind = _class_name(draft)
    # Inside a class, Python renames every `__name`. So methods that use one are written outside it.
    is_outside = any(name.startswith("__") and not name.endswith("__") for name in (draft.name, *options))
    if is_outside:
        draft.refuse_parameters({kind})
    methods = [
        *_attribute_methods(draft, style, attributes, f"super({kind}, self)" if is_outside else "super()"),
        block(f"def {style.method.format(parameters)}", [f"return {call}"]),
    ]
    summary = f"`{draft.name}` as a layer." + (f" `{MODE}` follows its mode." if follows_mode else "")
    moved = [_moved_out(draft, method) for method in methods if is_outside]
    members = [[assignment for _, assignment in moved]] if is_outside else methods
    body = [*docstring(summary), *(line for member in members for line in ("", *member))]
    parts = [*(function for function, _ in moved), block(f"class {kind}({style.base})", body)]
    return "\n\n\n".join(map("\n".join, parts))


def _owning_layer(
    draft: Draft, style: LayerStyle, original: DropIn, options: list[str], follows_mode: bool
) -> str:
    """The drop-in class. It holds the state, and its call takes all the rest."""
    ownership, owned = style.ownership, {one.input: one for one in original.state}
    data = [name for name in draft.signature.inputs if name not in owned]
    draft.refuse_parameters({"self", "super", "getattr", "state", *re.findall(r"\w+", style.method)})

    def read(one: Owned) -> str:
        template = (
            "{w}" if one.shape is None else ownership.reshaped if one.axis is None else ownership.aligned
        )
        return template.format(w=ownership.read(one), x=data[0], axis=one.axis, shape=one.shape)

    arguments = [read(owned[name]) if name in owned else name for name in draft.signature.inputs]
    arguments += [f"{name}={name}" for name in options]
    call = (style.in_mode if follows_mode else "{op}({arguments})").format(
        op=draft.name, arguments=", ".join(arguments)
    )
    parameters = [*map(draft.parameter, data)]
    # Options are keyword-only in the op, and may have been positional in the original.
    defaulted = sorted(options, key=lambda name: draft.signature.defaults[name] is not REQUIRED)
    parameters += [
        *map(draft.parameter, defaulted),
        style.mode_parameter * follows_mode,
        ownership.parameter,
    ]
    rest = "**kwargs" * style.takes_kwargs
    statements = "\n".join([f"super().__init__({rest})", *ownership.declare(original.state)])
    body = [
        *docstring(f"A stand-in for `{original.name}`, with its parameters and buffers under their names."),
        "",
        *block(f"def __init__({', '.join(filter(None, ['self', rest]))})", statements.split("\n")),
        "",
        *block(f"def {style.method.format(', '.join(filter(None, parameters)))}", [f"return {call}"]),
    ]
    draft.exported.append(original.name)
    return "\n".join(block(f"class {original.name}({style.base})", body))


def _moved_out(draft: Draft, method: list[str]) -> tuple[list[str], str]:
    """The method as a private function, and the statement that puts it into the class."""
    name, _, rest = method[0].removeprefix("def ").partition("(")
    private = draft.private(f"layer_{name.strip('_')}")
    return [f"def {private}({rest}", *method[1:]], f"{name} = {private}"


def _attribute_methods(
    draft: Draft, style: LayerStyle, attributes: Mapping[str, str], base: str
) -> list[list[str]]:
    if not attributes and not style.takes_kwargs:
        return []
    rest = [f"**{Names(attributes).fresh('kwargs')}"] * style.takes_kwargs
    parameters = [*(["*", *map(draft.parameter, attributes)] if attributes else []), *rest]
    assignments = [f"self.{attribute} = {name}" for name, attribute in attributes.items()]
    body = [f"{base}.__init__({''.join(rest)})", *assignments]
    methods = [block(f"def __init__({', '.join(['self', *parameters])})", body)]
    if style.is_frozen and attributes:
        message = "A compiled graph would keep the old `{name}`.\\nMake a new layer, or call the function."
        refusal = block(
            f"if name in {tuple(attributes.values())} and name in self.__dict__",
            [f'raise AttributeError(f"{message}")'],
        )
        methods.append(
            block("def __setattr__(self, name, value)", [*refusal, f"{base}.__setattr__(name, value)"])
        )
    return methods


def _class_name(draft: Draft) -> str:
    name = "".join(part[:1].upper() + part[1:] for part in draft.name.split("_"))
    if name == draft.name or not name.isidentifier() or keyword.iskeyword(name):
        # Keras names a layer after its class, and TensorFlow refuses a leading underscore there.
        stem = draft.name.lstrip("_")
        name = f"{stem if stem.isidentifier() else f'Op{stem}'}Layer"
    draft.exported.append(name)
    return name
