"""Lends a model a recording's weights and modes, so that it can run the recorded calls one by one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from gradsmith.adapters.models import Member, preserved
from gradsmith.adapters.recording import Array
from gradsmith.runtime import dispatch
from gradsmith.tools.model.tree import Tree, parent_of
from gradsmith.tools.record.content import Content, Weight

# (the module, its real call, its arguments, its keyword arguments) -> what the caller gets
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Loan(NamedTuple):
    """A recorded weight, and the model's tensor that takes its values, in this shape."""

    weight: Weight
    member: Member
    shape: tuple[int, ...]


class Stage:
    """A model whose every module call goes to `handler`. Whatever it does meanwhile is undone."""

    def __init__(self, tree: Tree):
        self.tree, self.api = tree, tree.api
        self.backend: Any = dispatch.load(tree.framework, "tools.recording")
        self.handler: Handler | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        modules = list(self.tree.modules.values())
        with ExitStack() as stack:
            stack.enter_context(preserved(modules))
            stack.enter_context(
                self.backend.borrowed(modules, [one.tensor for _, one in self.tree.members()])
            )
            stack.enter_context(self.api.eagerly())
            for module in modules:
                stack.enter_context(self.api.intercepted(module, partial(self._around, module)))
            yield

    def _around(
        self, module: Any, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return real(*args, **kwargs) if self.handler is None else self.handler(module, real, args, kwargs)


class Harness:
    """`modules` maps recorded names, the later ones of a shared module too, to the model's own modules."""

    def __init__(self, stage: Stage, content: Content, modules: Mapping[str, Any], loans: list[Loan]):
        self.stage, self.content, self.modules = stage, content, modules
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
        for name, module in self.stage.tree.modules.items():
            # A module that only the port has follows its parent.
            by_name[name] = modes.get(id(module), by_name.get(parent_of(name), False))
            self.stage.backend.set_training(module, by_name[name])

    def assign(self, loan: Loan, change: Callable[[Array], Array] = lambda values: values) -> None:
        values = change(self.content.read(loan.weight.value.key))
        self.stage.backend.assign(loan.member.tensor, values.reshape(loan.shape))

    def own_loans(self, module: Any) -> list[Loan]:
        found = (self.loans.get(id(member.tensor)) for member in self.stage.api.members(module))
        return [loan for loan in found if loan is not None]

    def loans_within(self, module: Any) -> list[Loan]:
        seen, stack, found = {id(module)}, [module], {}
        while stack:
            current = stack.pop()
            found.update({id(loan): loan for loan in self.own_loans(current)})
            children = {id(child): child for child in self.stage.api.children(current).values()}
            stack += [child for key, child in children.items() if key not in seen]
            seen.update(children)
        return list(found.values())
