"""The search for examples that fit a signature, which tries the usual kinds until one works."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.checking import WrongCount
from gradsmith.errors import GradsmithError
from gradsmith.tools.check.rule_calls import rule_calls_of
from gradsmith.tools.check.runs import Failure, ProbeRun, weights
from gradsmith.tools.check.subject import Subject

Shape = tuple[int, ...]
Build = Callable[[Sequence[Any], Mapping[str, Any]], Subject]

_SHAPES: tuple[Shape, ...] = ((3, 4), (4, 4), (6,), (2, 3, 4), (2, 3, 4, 4))
_DOMAINS = ((-2.5, 2.5), (0.05, 0.95), (1.1, 3.0))
_TENSORS = ("full", "row", "one", "0-d")
_NUMBERS = ("float", "int")
_PERFECT = (True, True, True)

# What a parameter's name says about the values that it can take.
_LOW = re.compile(r"min|^lo(w|wer)?(_|$)|^qn$", re.IGNORECASE)
_HIGH = re.compile(r"max|^hi(gh)?(_|$)|^upper|^qp$", re.IGNORECASE)
_FRACTION = re.compile(r"^(p|q|keep)$|prob|rate|ratio|momentum|drop|eps|decay", re.IGNORECASE)
_POSITIVE = re.compile(
    r"^(s|t|k|n)$|scale|step|alpha|beta|slope|temp|tau|sigma|std|var|width|clip|limit|thr|delta|lam|bound",
    re.IGNORECASE,
)
_GROUP = re.compile(r"group|block|chunk", re.IGNORECASE)
# Errors that a wrong guess can cause in sound code.
_ABOUT_SHAPES = re.compile(r"shape|dim|size|rank|ax[ei]s|ind(ex|ices)|unpack|type|channel|\dD", re.IGNORECASE)


class Attempt(NamedTuple):
    """The first run of a subject on its examples, and its failure if it has raised."""

    subject: Subject
    run: ProbeRun
    failure: Failure | None = None


def tried(subject: Subject) -> Attempt:
    try:
        return Attempt(subject, subject.run(subject.example, weights))
    except Failure as failure:
        return Attempt(subject, failure.run, failure)


def symptom_of(subject: Subject, failure: Failure) -> str | None:
    """The code of the fault that an exception is known to stand for."""
    if isinstance(failure.error, WrongCount):
        return "grad-count"
    said = str(failure.error)
    code = next((code for sign, code in subject.adapter.symptoms.items() if sign in said), None)
    # In forward, the tensor that cannot be written is an expanded example.
    return "mutates-input" if code == "mutates-grad" and not failure.in_backward else code


def is_a_bound(name: str) -> bool:
    return bool(_LOW.search(name) or _HIGH.search(name))


def guess(signature: inspect.Signature, kwargs: Mapping[str, Any], build: Build) -> Attempt:
    """The first guess that works and is finite, or else the one that gets furthest."""
    parameters = _required(signature, kwargs)

    def attempt(kinds: Sequence[str], shape: Shape, domain: tuple[float, float]) -> Attempt:
        args, named = [], dict(kwargs)
        for place, (parameter, kind) in enumerate(zip(parameters, kinds, strict=True)):
            value = _value(parameter.name, place, kind, shape, domain)
            if parameter.kind is parameter.KEYWORD_ONLY:
                named[parameter.name] = value
            else:
                args.append(value)
        return tried(replace(build(args, named), is_guessed=True))

    choices = list(_choices(parameters))
    best = attempt(choices[0], _SHAPES[0], _DOMAINS[0])
    for shape, domain, kinds in itertools.product(_shapes(best.subject, signature), _DOMAINS, choices):
        latest = attempt(kinds, shape, domain)
        if merit(latest) == _PERFECT:
            # What gets no gradient and works as a number is most likely meant to be one.
            for place, parameter in enumerate(parameters):
                if place and kinds[place] in _TENSORS and "float" in _kinds(parameter):
                    as_number = (*kinds[:place], "float", *kinds[place + 1 :])
                    if _may_be_a_number(latest, parameter.name):
                        other = attempt(as_number, shape, domain)
                        kinds, latest = (as_number, other) if merit(other) == _PERFECT else (kinds, latest)
            return latest
        best = max(best, latest, key=merit)
        if best.failure and symptom_of(best.subject, best.failure) in ("grad-count", "missing-apply"):
            break
    return best


def blame_the_guess(attempt: Attempt) -> None:
    """Raises where no guess worked, and that may be no fault of the subject."""
    subject, failure = attempt.subject, attempt.failure
    if failure is None or symptom_of(subject, failure) or isinstance(failure.error, NameError | ImportError):
        return
    calls = [made.call for made in rule_calls_of(subject).made]
    if any(call.rewrite for call in calls) and isinstance(failure.error, AttributeError):
        return
    has_several = len(subject.args) + len(subject.kwargs) > 1
    about_kinds = has_several and isinstance(failure.error, TypeError | AttributeError)
    if failure.in_backward:
        is_unfair = about_kinds and "callable" in failure.summary
    elif any(call.fault for call in calls):
        is_unfair = False
    else:
        is_unfair = has_several or bool(_ABOUT_SHAPES.search(str(failure.error)))
    if is_unfair:
        raise GradsmithError(
            f"No examples could be made up for `{subject.name}`: {failure.summary}\n"
            f"Pass some, as in `gs.check(subject, x, 0.5)`. For a command, name a function that takes only "
            f"tensors and supplies the rest."
        )


def merit(attempt: Attempt) -> tuple[bool, ...]:
    """A key that sorts attempts by how far they got."""
    run, failure = attempt.run, attempt.failure
    if failure is not None:
        return False, symptom_of(attempt.subject, failure) == "grad-count", failure.in_backward
    return True, not run.seen.unreduced, bool(np.isfinite(run.values).all())


def _may_be_a_number(attempt: Attempt, name: str) -> bool:
    subject = attempt.subject
    if subject.opened.op is not None:
        return False
    slot = next(position for position, slot in enumerate(subject.slots) if slot.name == name)
    return not attempt.run.gradient(subject.example, slot).any()


def _required(signature: inspect.Signature, kwargs: Mapping[str, Any]) -> list[inspect.Parameter]:
    found: list[inspect.Parameter] = []
    by_name = False
    for place, parameter in enumerate(signature.parameters.values()):
        by_name = by_name or parameter.name in kwargs
        if parameter.kind is parameter.VAR_POSITIONAL and not place:
            found.append(inspect.Parameter("x", parameter.POSITIONAL_ONLY))
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or parameter.name in kwargs:
            continue
        elif parameter.default is parameter.empty or not place:
            annotation = float if parameter.kind is parameter.KEYWORD_ONLY else parameter.empty
            annotation = annotation if parameter.annotation is parameter.empty else parameter.annotation
            kind = parameter.KEYWORD_ONLY if by_name else parameter.kind
            found.append(parameter.replace(kind=kind, annotation=annotation))
    return found


def _kinds(parameter: inspect.Parameter) -> tuple[str, ...]:
    text = str(parameter.annotation)
    if re.search(r"tensor|array", text, re.IGNORECASE):
        return _TENSORS
    named = next((kind for kind in (*_NUMBERS, "bool", "str") if re.search(rf"\b{kind}\b", text)), None)
    return (named,) if named else (*_TENSORS, *_NUMBERS)


def _choices(parameters: Sequence[inspect.Parameter]) -> Iterator[tuple[str, ...]]:
    """The kinds to try for the parameters: some tensors of the data's shape, and then all of one kind."""
    allowed = [_kinds(parameter) for parameter in parameters]
    found = [
        tuple(kind if place >= cut and kind in kinds else kinds[0] for place, kinds in enumerate(allowed))
        for cut in range(max(len(allowed), 1), 0, -1)
        for kind in (*_TENSORS, *_NUMBERS)
    ]
    yield from dict.fromkeys(found)


def _shapes(subject: Subject, signature: inspect.Signature) -> list[Shape]:
    """The shapes to try for the data, in order.

    A layer's first weight says how many features or channels it takes. An op that works on groups gets rows
    of two groups, since in a shorter row a group cannot be told from the row.
    """
    options = {name: one.default for name, one in signature.parameters.items()} | dict(subject.kwargs)
    groups = [n for name, n in options.items() if _GROUP.search(name) and type(n) is int and 2 < n <= 256]
    first = next(
        (slot.example.shape for slot in subject.slots if slot.is_state and slot.example.size > 1), ()
    )
    sizes = [*first[1:2], *first[:1]]
    fitted = [shape for n in sizes for shape in ((3, n), (2, n, 8), (2, n, 8, 8), (2, n, 4, 4, 4))]
    return list(dict.fromkeys([*fitted, *((2, 2 * n) for n in groups), *_SHAPES]))


def _value(name: str, place: int, kind: str, shape: Shape, domain: tuple[float, float]) -> Any:
    if kind in ("bool", "str"):
        return False if kind == "bool" else ""
    if kind == "int":
        return -2 if _LOW.search(name) else 3
    low, high = _range(name, domain) if place else domain
    if kind == "float":
        # Apart, so that two that are mixed up give another result.
        return 1.25 + place / 4 if (low, high) == domain or _POSITIVE.search(name) else (low + high) / 2
    size = {"full": shape, "row": shape[-1:], "one": (1,), "0-d": ()}[kind]
    return np.array(np.random.default_rng(place).uniform(low, high, size).round(2), np.float32)


def _range(name: str, domain: tuple[float, float]) -> tuple[float, float]:
    ranges = {_LOW: (-3, -1), _HIGH: (2, 4), _FRACTION: (0.1, 0.4), _POSITIVE: (0.3, 1.5)}
    return next((limits for pattern, limits in ranges.items() if pattern.search(name)), domain)
