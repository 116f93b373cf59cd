"""The loan of a recording's weights and modes to a model, which then runs the recorded calls one by one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from gradsmith.adapters import Replayer
from gradsmith.adapters.models import Array, Member
from gradsmith.adapters.undo import Undo
from gradsmith.tools.model.tree import Tree, parent_of
from gradsmith.tools.record.content import Content, Weight

# (the module, its real call, its arguments, its keyword arguments) -> what the caller gets
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Loan(NamedTuple):
    """A recorded weight, and the model's tensor that takes its values, in this shape."""

    weight: Weight
    member: Member
    shape: tuple[int, ...]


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

    def counterparts(self, name: str) -> list[Any]:
        found = (self.modules.get(alias) for alias in self.recorded[name].names)
        return list({id(module): module for module in found if module is not None}.values())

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
        values = change(self.content.read(loan.weight.value.key))
        self.sandbox.adapter.assign(loan.member.tensor, values.reshape(loan.shape))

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
