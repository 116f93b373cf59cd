"""The loan of a recording's weights and modes to a model, which then runs the recorded calls one by one."""

import zlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters import Replayer
from gradsmith.adapters.models import Array, Member, Unreadable
from gradsmith.adapters.undo import Undo
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import Tree, parent_of
from gradsmith.tools.record.content import Content, Weight
from gradsmith.tools.record.fitting import Leftover
from gradsmith.tools.record.values import Stored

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

    def __init__(
        self,
        sandbox: Sandbox,
        content: Content,
        modules: Mapping[str, Any],
        loans: list[Loan],
        is_reference: bool = False,
    ):
        self.sandbox, self.content, self.modules = sandbox, content, modules
        self.is_reference = is_reference
        self.ends = content.ends()
        self.recorded = {module.names[0]: module for module in content.modules}
        # By the id of the model's tensor.
        self.loans = {id(loan.member.tensor): loan for loan in loans}
        # The results of the calls tried so far, in the model's own containers, with `Stored` for tensors.
        self.templates: dict[int, Any] = {}
        # For each, what has to become of the keywords that the model lacks.
        self.leftovers: dict[int, Leftover] = {}
        # Those of them that the model gets wrong.
        self.faulty: set[int] = set()
        # Those whose recorded results cannot stand in for the model's, each with a sentence on why.
        self.unservable: dict[int, str] = {}
        # By the id of a member's tensor: a checksum of its values, and the values if it has no loan.
        self._checksums: dict[int, Hashable] = {}
        self._unlent: dict[int, Array] = {}

    def counterparts(self, name: str) -> list[Any]:
        """The model's callable modules for a recorded one: several, if only the reference shares it."""
        found = (self.modules.get(alias) for alias in self.recorded[name].names)
        called = (one for one in found if one is not None and not self.sandbox.adapter.is_container(one))
        return list({id(module): module for module in called}.values())

    def prepare(self) -> None:
        """Gives the model the recorded weights and modes."""
        adapter = self.sandbox.adapter
        for loan in self.loans.values():
            self.assign(loan)
        for _, member in self.sandbox.tree.members():
            # A port may keep state in a buffer where the reference has a plain attribute.
            if (key := id(member.tensor)) not in self.loans and adapter.is_ready(member.tensor):
                with suppress(Unreadable):
                    self._unlent[key] = adapter.values_of(member.tensor)
                    self._checksums[key] = _checksum(self._unlent[key])
        modes = {
            id(one): module.training
            for name, module in self.recorded.items()
            for one in self.counterparts(name)
        }
        by_name: dict[str, bool] = {}
        for name, module in self.sandbox.tree.modules.items():
            # A module that only the port has follows its parent.
            by_name[name] = modes.get(id(module), by_name.get(parent_of(name), False))
            adapter.set_training(module, by_name[name])

    def assign(self, loan: Loan, change: Callable[[Array], Array] = lambda values: values) -> None:
        adapter, tensor = self.sandbox.adapter, loan.member.tensor
        adapter.assign(tensor, change(self.values(loan)))
        self._checksums[id(tensor)] = _checksum(adapter.values_of(tensor))

    def changed_values(self, old: Any, new: Any) -> Array | None:
        """The values of a member's tensor `new`, unless they are those that were assigned to `old`."""
        if id(old) not in self._checksums:
            return None
        values = self.sandbox.adapter.values_of(new)
        return None if _checksum(values) == self._checksums[id(old)] else values

    def restore(self, tensor: Any) -> None:
        if loan := self.loans.get(id(tensor)):
            self.assign(loan)
        else:
            self.sandbox.adapter.assign(tensor, self._unlent[id(tensor)])

    def values(self, loan: Loan) -> Array:
        """What the model's tensor holds at the start of each trial."""
        if loan.own is not None:
            return loan.own
        return loan.laid_out(self.content.read(loan.weight.value.key)).reshape(loan.shape)

    def loans_of(self, module: Any) -> list[Loan]:
        found = (self.loans.get(id(member.tensor)) for member in self.sandbox.adapter.members(module))
        return [loan for loan in found if loan is not None]

    def loans_within(self, module: Any) -> list[Loan]:
        return list({id(loan): loan for one in self.within(module) for loan in self.loans_of(one)}.values())

    def within(self, module: Any) -> list[Any]:
        """The module, and every module inside it."""
        found, stack = {id(module): module}, [module]
        while stack:
            children = {id(child): child for child in self.sandbox.adapter.children(stack.pop()).values()}
            stack += [child for key, child in children.items() if key not in found]
            found.update(children)
        return list(found.values())

    def has_changed(self, recorded: Any, arguments: Any) -> bool:
        """Whether the tensors in `arguments`, which were as recorded before a call, no longer are."""
        adapter = self.sandbox.adapter
        before, after = nested.leaves(recorded, Stored), nested.leaves(arguments, adapter.tensor_type)
        return before.keys() != after.keys() or not all(
            np.array_equal(
                self.content.read(one.key).ravel(), adapter.array(after[path]).ravel(), equal_nan=True
            )
            for path, one in before.items()
        )


def _checksum(values: Array) -> Hashable:
    return values.shape, zlib.crc32(values.ravel().view(np.uint8).data)
