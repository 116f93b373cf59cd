"""`gs.torch.attach`: an op on the weight or the input of every module of a kind.

A hook puts the op's result into the module's `vars` for the length of a call, where it hides the parameter.
So classes, parameters and state-dict keys stay as they are.
"""

import difflib
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith.errors import GradsmithError, warn
from gradsmith.frameworks.torch.tensors import SCRIPTED
from gradsmith.runtime.op import Op

Given = Op[...] | Callable[[Any], nn.Module] | None
# An op, or the name of the child that holds a Layer.
Applied = Callable[[Tensor], Tensor] | str
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Handle:
    """What `attach` returns. `names` lists the modules that got an op, and `remove()` takes the ops off."""

    def __init__(self, names: list[str], undo: ExitStack):
        self.names, self._undo = names, undo

    def __repr__(self) -> str:
        return f"<gradsmith ops attached to {len(self.names)} module{'s' * (len(self.names) != 1)}>"

    def remove(self) -> None:
        self._undo.close()


def attach(
    model: nn.Module,
    kinds: type[nn.Module] | tuple[type[nn.Module], ...],
    *,
    weight: Given = None,
    input: Given = None,
    exclude: Iterable[str] = (),
) -> Handle:
    """Applies an op to the weight, the input or both of every module of these kinds, whenever it is called.

    `weight` and `input` are each an op, or a function from the module to a Layer. `exclude` holds the names
    of modules to leave out, with all that is inside them.
    """
    _check_arguments(model, kinds, weight, input)
    chosen = _chosen(model, kinds, [exclude] if isinstance(exclude, str) else list(exclude))
    with ExitStack() as undo:
        for module in list(model.modules()):
            if module in chosen:
                _attach(chosen[module], module, weight, input, undo)
            if isinstance(module, nn.MultiheadAttention) and module.out_proj in chosen:
                _Projection(input is not None).register(module, undo)
            is_nesting = isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor
            if is_nesting and not chosen.keys().isdisjoint(module.modules()):
                # For inference it would make nested tensors, which only torch's own fused layers take.
                undo.callback(setattr, module, "use_nested_tensor", True)
                module.use_nested_tensor = False  # type: ignore[assignment]
        return Handle(list(chosen.values()), undo.pop_all())


def _check_arguments(model: object, kinds: object, weight: object, input: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, SCRIPTED):
        raise GradsmithError(
            f"`gs.torch.attach` needs a torch Module that runs in Python, and got a `{type(model).__name__}`."
            f"\nPass an instance of the model, from before any scripting."
        )
    for kind in kinds if isinstance(kinds, tuple) else (kinds,):
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise GradsmithError(
                f"`kinds` has a `{type(kind).__name__}`, which is no class of modules.\n"
                f"Pass a class such as `nn.Linear`, or a tuple of them."
            )
    if weight is None and input is None:
        raise GradsmithError("`gs.torch.attach` has no op to attach.\nPass `weight=`, `input=` or both.")
    for name, given in (("weight", weight), ("input", input)):
        if isinstance(given, nn.Module) or not (given is None or callable(given)):
            raise GradsmithError(
                f"`{name}` is a `{type(given).__name__}`, and must be an op or a function.\nEach module "
                f"needs a layer of its own, so write `{name}=lambda module: gs.torch.Layer(op, ...)`."
            )


def _chosen(model: nn.Module, kinds: Any, exclude: list[str]) -> dict[nn.Module, str]:
    """The modules to attach to, each with its first name."""
    named = dict(model.named_modules(remove_duplicate=False))
    for name in exclude:
        if name not in named:
            close = difflib.get_close_matches(str(name), named, n=1)
            raise GradsmithError(
                f"`exclude` has {name!r}, and the model has no module of that name.\n"
                f"{f'Did you mean {close[0]!r}? ' if close else ''}`model.named_modules()` gives the names."
            )
    excluded = {module for name in exclude for module in named[name].modules()}
    matching = {module for module in named.values() if isinstance(module, kinds)} - excluded
    matching |= {module.out_proj for module in matching if isinstance(module, nn.MultiheadAttention)}
    chosen = {module: name for name, module in model.named_modules() if module in matching - excluded}
    if not chosen:
        wanted = " or ".join(
            f"`{kind.__name__}`" for kind in (kinds if isinstance(kinds, tuple) else [kinds])
        )
        present = sorted({type(module).__name__ for module in named.values() if _weights(module)})
        raise GradsmithError(
            f"The model has no {wanted or 'such module'}{' that is not excluded' * bool(exclude)}, so "
            f"nothing would be attached.\nIts modules with weights are: {', '.join(present) or 'none'}."
        )
    return chosen


def _weights(module: nn.Module) -> list[str]:
    names = _PROJECTIONS if isinstance(module, nn.MultiheadAttention) else ("weight",)
    return [name for name in names if module._parameters.get(name) is not None]


def _attach(name: str, module: nn.Module, weight: Given, input: Given, undo: ExitStack) -> None:
    title = f"`{name or type(module).__name__}`"
    for role, given in (("weight", weight), ("input", input)):
        if given is None:
            continue
        kind = _Weights if role == "weight" else _Inputs
        if _hook_of(module, kind) is not None:
            raise GradsmithError(
                f"{title} already has an op on its {role}.\nCall `remove()` on that handle first, or put the "
                f"module in `exclude`."
            )
        keys = _weights(module) if role == "weight" else ["input"]
        if not keys:
            raise GradsmithError(
                f"{title} has no parameter `weight`.\nLeave it out of `kinds`, or put it in `exclude`. If "
                f"its weight is pruned or parametrised, make that permanent first."
            )
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        if role == "weight" and code and any("checkpoint" in word for word in code.co_names):
            warn(
                f"{title} may use checkpointing inside its own forward. That runs again after the call, "
                f"reads the weight without the op, and gives a wrong gradient.\nCheckpoint the whole module "
                f"instead."
            )
        kind({key: _applied(title, module, key, given, undo) for key in keys}).register(module, undo)


def _applied(title: str, module: nn.Module, key: str, given: Any, undo: ExitStack) -> Applied:
    if isinstance(given.func if isinstance(given, partial) else given, Op):
        _check_complete(given)
        op: Applied = given
        return op
    function = f"For {title}, the function given to `gs.torch.attach`"
    advice = (
        "It gets the module, not a tensor, and returns a `gs.torch.Layer`. To set an op's options, you can "
        "also pass `functools.partial(op, ...)`."
    )
    try:
        layer = given(module)
    except Exception as error:
        raise GradsmithError(f"{function} raised {type(error).__name__}: {error}\n{advice}") from error
    if not isinstance(layer, nn.Module):
        raise GradsmithError(f"{function} returned a `{type(layer).__name__}`.\n{advice}")
    if hasattr(module, name := f"{key}_op") or isinstance(module, nn.Sequential | nn.ModuleList):
        raise GradsmithError(f"{title} cannot take a child named `{name}`.\nPass an op in place of a Layer.")
    if (parameter := next(module.parameters(), None)) is not None:
        layer.to(parameter.device)
    undo.callback(module._modules.pop, name, None)
    module.add_module(name, layer.train(module.training))
    return name


def _check_complete(given: Any) -> None:
    """Raises if an op needs more than one tensor, which would otherwise show only in the model's call."""
    call: Any = given if isinstance(given, partial) else partial(given)
    try:
        call.func._definition.signature.bind((*call.args, 0.0), call.keywords)
    except GradsmithError as error:
        raise GradsmithError(
            f"{str(error).splitlines()[0]}\n`gs.torch.attach` passes it one tensor. Set the rest with "
            f"`functools.partial(op, ...)`, or to learn one, with `lambda module: gs.torch.Layer(op, ...)`."
        ) from None


def _hook_of(module: nn.Module, kind: type["_Hook"]) -> Any:
    owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
    return next((owner for owner in owners if isinstance(owner, kind)), None)


class _Hook:
    """Hooks that hold no module, so that they serve a copy of the model too."""

    def __init__(self, ops: dict[str, Applied]):
        self.ops = ops

    def apply(self, module: nn.Module, key: str, tensor: Tensor) -> Tensor:
        op = self.ops[key]
        result: Tensor = (getattr(module, op) if isinstance(op, str) else op)(tensor)
        if isinstance(result, tuple):
            raise GradsmithError(
                f"The op on the {key} of a `{type(module).__name__}` has several results.\n"
                f"Attach an op that returns one tensor."
            )
        return result


class _Weights(_Hook):
    """The hooks that hide a module's weights behind the ops' results, for one call."""

    def register(self, module: nn.Module, undo: ExitStack) -> None:
        undo.callback(self.leave, module)
        undo.callback(module.register_forward_pre_hook(self.enter).remove)
        undo.callback(module.register_forward_hook(self.leave, prepend=True, always_call=True).remove)

    def enter(self, module: Any, *_: object) -> None:
        for key in self.ops:
            if key not in module._parameters:
                raise GradsmithError(
                    f"The `{key}` of a `{type(module).__name__}` was pruned or parametrised after an op was "
                    f"attached to it.\nMake that permanent, or call `remove()` on the handle."
                )
            module.__dict__[key] = self.apply(module, key, module._parameters[key])

    def leave(self, module: nn.Module, *_: object) -> None:
        for key in self.ops:
            module.__dict__.pop(key, None)


class _Inputs(_Hook):
    """The hook that applies an op to a module's first argument, or to attention's first three."""

    def register(self, module: nn.Module, undo: ExitStack) -> None:
        count = 3 if isinstance(module, nn.MultiheadAttention) else 1
        self.names = list(inspect.signature(module.forward).parameters)[:count]
        undo.callback(module.register_forward_pre_hook(self.enter, with_kwargs=True).remove)

    def enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Self-attention gives one tensor three times, and is faster if it stays one.
        done: list[tuple[Tensor, Tensor]] = []

        def changed(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.is_floating_point():
                return value
            for old, new in done:
                if old is value:
                    return new
            done.append((value, self.apply(module, "input", value)))
            return done[-1][1]

        args = tuple(changed(one) if i < len(self.names) else one for i, one in enumerate(args))
        return args, {key: changed(one) if key in self.names else one for key, one in kwargs.items()}


class _Projection:
    """The hooks for a `MultiheadAttention`, which reads the weight of its `out_proj` and never calls it.

    To reach that layer's input, attention is given the identity as the weight, and the layer is called after.
    """

    def __init__(self, needs_call: bool):
        self.needs_call = needs_call

    def register(self, module: nn.MultiheadAttention, undo: ExitStack) -> None:
        undo.callback(self.clear, module)
        undo.callback(module.register_forward_pre_hook(self.enter).remove)
        undo.callback(module.register_forward_hook(self.leave, prepend=True, always_call=True).remove)

    def enter(self, module: Any, *_: object) -> None:
        layer = module.out_proj
        if _hook_of(layer, _Inputs) is None:
            _hook_of(layer, _Weights).enter(layer)
            return
        weight = layer._parameters["weight"]
        layer.__dict__["weight"] = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
        if layer.bias is not None:
            layer.__dict__["bias"] = torch.zeros_like(layer.bias)

    def leave(self, module: Any, _: object, result: Any) -> Any:
        self.clear(module)
        if result is None or not self.needs_call:
            return None
        return module.out_proj(result[0]), *result[1:]

    def clear(self, module: Any) -> None:
        module.out_proj.__dict__.pop("weight", None)
        module.out_proj.__dict__.pop("bias", None)
