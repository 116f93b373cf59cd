"""The weights' part in one trial: their gradients, what the call does to them, and putting them back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.adapters.undo import Undo
from gradsmith.tools.record.content import RecordedCall
from gradsmith.tools.record.harness import Harness, Loan
from gradsmith.tools.record.readings import Nudge, Reading, other_shape
from gradsmith.tools.record.values import PLAIN


class TrialWeights:
    """The weights and attributes of the modules in a trial. `undo` reverses any change to them."""

    def __init__(self, harness: Harness, undo: Undo):
        self._harness, self._undo = harness, undo
        self._content, self._adapter = harness.content, harness.sandbox.adapter
        # By weight: its gradient, and its new values if the call has changed them.
        self.gradients: dict[str, Array] = {}
        self.updates: dict[str, Array] = {}
        self._has_unlent_update = False
        # By the id of each protected module: the module, its attributes, and its members' tensors by name.
        self._before: dict[int, tuple[Any, dict[str, Any], dict[str, Any]]] = {}

    def learned(self, module: Any, call: RecordedCall) -> list[Loan]:
        """The weights that the reference trains, and this call may use."""
        loans = {id(loan): loan for loan in self._harness.loans_within(module)}
        if elsewhere := set(call.weight_grads) - {loan.weight.names[0] for loan in loans.values()}:
            loans |= {
                id(one): one for one in self._harness.loans.values() if one.weight.names[0] in elsewhere
            }
        return [loan for loan in loans.values() if loan.weight.trainable]

    def change(self, loan: Loan, change: Nudge) -> None:
        self._undo.callback(self._harness.assign, loan)
        self._harness.assign(loan, change)

    def protect(self, module: Any) -> None:
        """Notes the state of a module that is about to run, and of those inside, which it may change too."""
        if id(module) not in self._before:
            new = [one for one in self._harness.within(module) if id(one) not in self._before]
            self._undo.preserve(new)
            for one in new:
                tensors = {member.name: member.tensor for member in self._adapter.members(one)}
                self._before[id(one)] = one, dict(vars(one)), tensors

    def changed_attribute(self, module: Any) -> str | None:
        """The name of a public attribute, or a tensor, that has changed since the module was protected."""
        _, before, _ = self._before.get(id(module), (module, vars(module), {}))
        for name, new in vars(module).items():
            old = before.get(name)
            is_same = new is old or (type(old) is type(new) in PLAIN and old == new)
            if not is_same and (name[:1] != "_" or isinstance(new, self._adapter.tensor_type)):
                return str(name)
        return None

    def has_new_state(self) -> bool:
        """Whether the call has changed an attribute, or a buffer that the reference does not have."""
        return self._has_unlent_update or any(
            self.changed_attribute(one) for one, *_ in self._before.values()
        )

    def take_gradients(self, loans: Sequence[Loan], gradients: Sequence[Array | None]) -> None:
        for loan, gradient in zip(loans, gradients, strict=True):
            if gradient is not None:
                name = loan.weight.names[0]
                self.gradients[name] = self.gradients.get(name, 0) + gradient.reshape(-1)

    def take_updates(self) -> None:
        for module, _, tensors in self._before.values():
            # By name, since a module may assign a new tensor.
            for member in self._adapter.members(module):
                old = tensors.get(member.name)
                if (
                    old is not None
                    and (values := self._harness.changed_values(old, member.tensor)) is not None
                ):
                    self._undo.callback(self._harness.restore, old)
                    if loan := self._harness.loans.get(id(old)):
                        self.updates[loan.weight.names[0]] = values
                    self._has_unlent_update |= loan is None

    def read_gradients(self, loans: Sequence[Loan], parts: Sequence[RecordedCall]) -> Iterator[Reading]:
        """`parts` are the recorded calls whose work the trial has done."""
        if self._content.version == 1 and any(call.random for call in parts):
            return
        for name, loan in {loan.weight.names[0]: loan for loan in loans}.items():
            keys = [call.weight_grads[name] for call in parts if name in call.weight_grads]
            actual = self.gradients.get(name)
            if loan.keeps_gradient and (keys or (actual is not None and actual.any())):
                expected: Array = np.zeros((), np.float32)
                if keys:
                    expected = loan.laid_out(np.asarray(sum(map(self._content.read, keys)))).reshape(-1)
                actual = np.zeros_like(expected) if actual is None else actual
                expected, what = np.broadcast_to(expected, actual.shape), f"the gradient of `{name}`"
                yield Reading("parameter-grad", what, expected, actual, self._dtypes(loan))

    def read_updates(self, parts: Sequence[RecordedCall], misfits: list[str]) -> Iterator[Reading]:
        """An update of another size is added to `misfits` instead."""
        tensors = (tensor for _, _, own in self._before.values() for tensor in own.values())
        lent = filter(None, (self._harness.loans.get(id(tensor)) for tensor in tensors))
        for name, loan in (
            {one.weight.names[0]: one for one in lent}.items() if self._content.version > 1 else ()
        ):
            keys = [call.updates[name] for call in parts if name in call.updates]
            # Each recorded update starts from the first values, so two do not tell where they end together.
            if len(keys) == 1 or (not keys and name in self.updates):
                first = self._harness.values(loan)
                expected = loan.laid_out(self._content.read(keys[0])) if keys else first
                actual, what = self.updates.get(name, first), f"`{name}` after the call"
                if actual.size == expected.size:
                    flat = expected.reshape(-1), actual.reshape(-1)
                    yield Reading("buffer-update", what, *flat, self._dtypes(loan), before=first)
                else:
                    misfits.append(other_shape(what, actual, expected))

    def _dtypes(self, loan: Loan) -> tuple[str, str]:
        return loan.weight.value.dtype, self._adapter.dtype_of(loan.member.tensor)
