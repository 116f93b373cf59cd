"""The parameters of a lifted op: the original's arguments, and then its state."""

import inspect
import numbers
from collections.abc import Collection
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.lifting import Inexpressible
from gradsmith.compiler.source import Names
from gradsmith.language.signature import REQUIRED
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import SlotRef, Subject, TensorSlot, signature_of


class OpParameter(NamedTuple):
    """One input or option of a lifted op."""

    name: str
    # A `SlotRef`, a number, or the str or None that the op is lifted for.
    value: Any
    is_option: bool
    default: Any = REQUIRED
    # Where the original takes it: a position, a keyword, or None for state.
    origin: int | str | None = None
    # Whether it is an int or a bool for whose other values there are no formulas.
    is_pinned: bool = False
    # Whether it is an option only because it is pinned, or follows one that is.
    is_moved: bool = False

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, numbers.Real) and not self.is_pinned

    @property
    def is_fixed(self) -> bool:
        return self.is_pinned or self.value is None or isinstance(self.value, str)


class _ByLargest(Subject):
    """A subject whose data is its largest argument, wherever that stands."""

    @cached_property
    def data(self) -> int | None:
        floats = [i for i, slot in enumerate(self.slots) if slot.is_float and not slot.is_state]
        return max(floats, key=lambda i: (self.slots[i].example.size, self.slots[i].wanted), default=None)


def in_full(subject: Subject) -> Subject:
    """The subject in at least float32 and, if it takes that, with a gradient for every float tensor."""
    subject = _ByLargest(**{one.name: getattr(subject, one.name) for one in fields(subject)})
    slots = [
        slot._replace(dtype="float32") if slot.dtype.endswith("float16") else slot for slot in subject.slots
    ]
    for wanted in ([slot._replace(wanted=slot.is_float) for slot in slots], slots):
        if (wider := replace(subject, slots=tuple(wanted))).attempt(wider.example, weights):
            return wider
    return subject


def of(subject: Subject) -> list[OpParameter]:
    declared = signature_of(subject.opened).parameters
    given: list[tuple[str, Any, int | str]] = [
        (name, value, place)
        for place, (name, value) in enumerate(zip(subject.names, subject.args, strict=True))
    ]
    for name, parameter in declared.items():
        value = subject.kwargs.get(name, parameter.default)
        if name not in subject.names and value is not REQUIRED:
            given.append((name, value, name))
    has_state = any(slot.is_state for slot in subject.slots)
    found = []
    for name, value, origin in given:
        default = declared[name].default if name in declared else REQUIRED
        is_keyword = name in declared and declared[name].kind is inspect.Parameter.KEYWORD_ONLY
        # State has no default, so no input before it can have one.
        is_option = is_keyword or (has_state and isinstance(origin, str))
        if isinstance(value, SlotRef):
            found.append(
                OpParameter(name, value, False, default if _is_number(default) else REQUIRED, origin)
            )
        elif _is_number(value):
            is_kept = _is_number(default) and (is_option or not has_state)
            found.append(OpParameter(name, value, is_option, default if is_kept else REQUIRED, origin))
        elif value is None or isinstance(value, str):
            found.append(OpParameter(name, value, True, value, origin))
        elif isinstance(value, list | tuple | dict) and "SlotRef(" in repr(value):
            raise Inexpressible(
                f"takes tensors inside `{name}`", "Lift a function that takes each by itself."
            )
    names = Names(parameter.name for parameter in found)
    for position, slot in enumerate(subject.slots):
        if slot.is_state:
            label = slot.name if not slot.name[0].isdigit() else f"layer_{slot.name}"
            found.append(OpParameter(names.fresh(label), SlotRef(position), False))
    return _with_valid_defaults(found)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _with_valid_defaults(listed: list[OpParameter]) -> list[OpParameter]:
    last = max(i for i, one in enumerate(listed) if not one.is_option and (one.default is REQUIRED or not i))
    return [
        one._replace(default=REQUIRED) if i < last and not one.is_option else one
        for i, one in enumerate(listed)
    ]


def pinned(listed: list[OpParameter], names: Collection[str]) -> list[OpParameter]:
    """The parameters, with those in `names` pinned: fixed at their examples' values, and so options.

    Later numbers become options too. As inputs, they would silently get what is meant for a pinned one.
    """
    changed: list[OpParameter] = []
    for one in listed:
        if one.name in names:
            one = one._replace(is_pinned=True, default=one.value if one.default is REQUIRED else one.default)
        if not one.is_option and (one.is_pinned or (one.is_number and any(p.is_moved for p in changed))):
            one = one._replace(is_option=True, is_moved=True)
        changed.append(one)
    return changed


def with_values(subject: Subject, listed: list[OpParameter]) -> Subject:
    """The original, called with the values in `listed`."""
    args, kwargs = list(subject.args), dict(subject.kwargs)
    for parameter in listed:
        if isinstance(parameter.origin, int):
            args[parameter.origin] = parameter.value
        elif parameter.origin is not None:
            kwargs[parameter.origin] = parameter.value
    return replace(subject, args=tuple(args), kwargs=kwargs)


def as_tensors(
    subject: Subject, listed: list[OpParameter], dtype: str, differentiated: bool
) -> tuple[Subject, list[OpParameter]]:
    """The same call with each number as a 0-d tensor, in slots after the original's."""
    slots, changed = list(subject.slots), []
    for parameter in listed:
        if parameter.is_number:
            value = parameter.value
            whole = "bool" if isinstance(value, bool) else "int64"
            its_dtype = whole if isinstance(value, numbers.Integral) else dtype
            wanted = differentiated and its_dtype == dtype and not parameter.is_option
            parameter = parameter._replace(value=SlotRef(len(slots)))
            slots.append(TensorSlot(parameter.name, its_dtype, np.array(value), wanted))
        changed.append(parameter)
    return replace(with_values(subject, changed), slots=tuple(slots)), changed
