"""The loan of a recording's weights and modes to a model, which then runs the recorded calls one by one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters import Replayer
from gradsmith.adapters.models import Array, Member
from gradsmith.adapters.undo import Undo
from gradsmith.tools.model.tree import Tree, parent_of
from gradsmith.tools.record.content import Content, Weight
from gradsmith.tools.record.fitting import Leftover

# (the module, its real call, its arguments, its keyword arguments) -> what the caller gets
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Loan(NamedTuple):
    """A recorded weight, and the model's tensor that takes its values, in this shape."""

    weight: Weight
    member: Member
    shape: tuple[int, ...]
    # The user's function from the reference's layout to the model's.
    layout: Callable[[Array], Any] | None = None
    # False if that function does more than move elements, so that it does not apply to a gradient.
    keeps_gradient: bool = True
    # The model's own values, if it is to keep them.
    own: Array | None = None

    def laid_out(self, values: Array) -> Array:
        return values if self.layout is None else np.asarray(self.layout(values.copy()))


class Sandbox:
    """A model whose every module call goes to `handler`. Whatever it does meanwhile is undone."""

    def __init__(self, tree: Tree[Replayer]):
        self.tree, self.adapter = tree, tree.adapter
        self.handler: Handler | None = None

    def open(self, undo: Undo) -> None:
        modules = list(self.tree.modules.values())
        undo.preserve(modules)
        self.adapter.keep_generator(undo)
        self.adapter.borrow(modules, [one.tensor for _, one in self.tree.members()], undo)
        self.adapter.run_eagerly(undo)
        for module in modules:
            self.adapter.intercept(module, partial(self._around, module), undo)

    def _around(
        self, module: Any, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return real(*args, **kwargs) if self.handler is None else self.handler(module, real, args, kwargs)


class Harness:
    """A sandbox paired with a recording. `modules` maps each recorded name to the model's module."""

    def __init__(self, sandbox: Sandbox, content: Content, modules: Mapping[str, Any], loans: list[Loan]):
        self.sandbox, self.content, self.modules = sandbox, content, modules
        self.ends = content.ends()
        self.recorded = {module.names[0]: module for module in content.modules}
        # By the id of the model's tensor.
        self.loans = {id(loan.member.tensor): loan for loan in loans}
        # The results of the calls tried so far, in the model's own containers, with `Stored` for tensors.
        self.templates: dict[int, Any] = {}
        # For each, what has to become of the keywords that the model lacks.
        self.leftovers: dict[int, Leftover] = {}

    def counterparts(self, name: str) -> list[Any]:
        found = (self.modules.get(alias) for alias in self.recorded[name].names)
        called = (one for one in found if one is not None and not self.sandbox.adapter.is_container(one))
        return list({id(module): module for module in called}.values())

    def prepare(self) -> None:
        for loan in self.loans.values():
            self.assign(loan)
        modes = {
            id(one): module.training
            for name, module in self.recorded.items()
            for one in self.counterparts(name)
        }
        by_name: dict[str, bool] = {}
        for name, module in self.sandbox.tree.modules.items():
            # A module that only the port has follows its parent.
            by_name[name] = modes.get(id(module), by_name.get(parent_of(name), False))
            self.sandbox.adapter.set_training(module, by_name[name])

    def assign(self, loan: Loan, change: Callable[[Array], Array] = lambda values: values) -> None:
        self.sandbox.adapter.assign(loan.member.tensor, change(self.values(loan)))

    def values(self, loan: Loan) -> Array:
        """What the model's tensor holds at the start of each trial."""
        if loan.own is not None:
            return loan.own
        return loan.laid_out(self.content.read(loan.weight.value.key)).reshape(loan.shape)

    def loans_of(self, module: Any) -> list[Loan]:
        found = (self.loans.get(id(member.tensor)) for member in self.sandbox.adapter.members(module))
        return [loan for loan in found if loan is not None]

    def loans_within(self, module: Any) -> list[Loan]:
        seen, stack, found = {id(module)}, [module], {}
        while stack:
            current = stack.pop()
            found.update({id(loan): loan for loan in self.loans_of(current)})
            children = {id(child): child for child in self.sandbox.adapter.children(current).values()}
            stack += [child for key, child in children.items() if key not in seen]
            seen.update(children)
        return list(found.values())
