"""Findings about the place where a NaN or an infinity first arises, and not those that it spreads to."""

from dataclasses import dataclass
from typing import Any

from gradsmith.errors import GradsmithError
from gradsmith.tools.model.tree import label, parent_of
from gradsmith.tools.report import Finding, Severity
from gradsmith.tools.watch.journal import Journal, WatchedCall
from gradsmith.tools.watch.statistics import MINUS, NAN, Statistics, size_of

_FIX_VALUE = (
    "Look there for log, sqrt or division at 0, an overflow, or a softmax over a row that is all masked. "
    "`stop=True` raises at that call, with its inputs."
)
_FIX_GRAD = "Look there for sqrt, log, a power or a norm at 0, or a `where` whose other branch is not finite."
_MASK = "That is usual for a mask. Otherwise, look there for a log of 0 or an overflow."


class _Stopped(GradsmithError):
    """The error that `stop=True` raises. `inputs` holds copies of the call's tensor arguments, by path."""

    inputs: dict[str, Any]


@dataclass
class Taint:
    """The kinds of non-finite value that a running call has had from its caller or its children."""

    kinds: frozenset[str] = frozenset()
    # Whether a fault upstream has been reported, which explains anything that follows.
    explained: bool = False


class Origins:
    """The search for the origins of non-finite values and gradients, as calls begin and end."""

    def __init__(self, journal: Journal):
        self._journal = journal
        self._outside = Taint()
        # After a step with a fault, the weights are bad too, and every module would seem to be an origin.
        self._settled = self._found = False
        # A returned tensor with -inf that does not look like a mask, and the call that made it.
        self._suspect: tuple[Statistics, WatchedCall] | None = None

    def next_step(self) -> None:
        self._outside, self._settled, self._suspect = Taint(), self._found, None

    def entering(self, call: WatchedCall, caller: Taint | None) -> Taint:
        for path, figures in call.inputs.items():
            if figures.nonfinite and caller is None:
                self._arrives(call, path, figures)
            elif figures.nonfinite and caller is not None and call._parent is not None:
                self._see(call._parent, caller, figures, f"what it passes to `{call.name}` as `{path}`")
        kinds = frozenset().union(*(figures._kinds for figures in call.inputs.values()))
        return Taint(kinds, bool(kinds - {MINUS}) and (caller or self._outside).explained)

    def leaving(self, call: WatchedCall, taint: Taint, caller: Taint | None) -> None:
        caller = caller or self._outside
        for path, figures in call.outputs.items():
            if figures.nonfinite:
                self._see(call, taint, figures, f"its result `{path}`", returned=True)
                caller.kinds |= figures._kinds
                caller.explained |= taint.explained

    def _arrives(self, call: WatchedCall, path: str, figures: Statistics) -> None:
        if self._outside.explained or self._settled:
            return
        message = f"{_amount(figures)} of the argument `{path}`, before the model has touched it."
        if NAN in figures._kinds:
            self._outside.explained = True
            self._fault("nonfinite-value", call, message, "Check the data, and the code that prepares it.")
        else:
            self._add("nonfinite-value", "note", call, message, _MASK)

    def _see(
        self, call: WatchedCall, taint: Taint, figures: Statistics, place: str, returned: bool = False
    ) -> None:
        new = figures._kinds - taint.kinds
        taint.kinds |= new
        if not new or taint.explained or self._settled:
            return
        message = f"{_amount(figures)} of {place}."
        if new == {MINUS}:
            self._add("nonfinite-value", "note", call, message, _MASK)
            if returned and figures.min < figures.max:
                self._suspect = figures, call
            return
        taint.explained = True
        if bad := self._bad_parameters(call):
            message += f" The parameter `{bad[0]}` is not finite."
            fix = "Check where the weights came from. If from training, watch the steps before this one."
            self._fault("nonfinite-value", call, message, fix)
        elif self._suspect is not None and any(self._suspect[0] is given for given in call.inputs.values()):
            figures, source = self._suspect
            self._journal.findings.pop(("nonfinite-value", "note", label(source.name)), None)
            message = f"{_amount(figures)} of its result, and `{label(call.name)}` turns that into worse."
            self._fault("nonfinite-value", source, message, _FIX_VALUE)
        else:
            given = any(one.nonfinite for one in call.inputs.values())
            message += " Its inputs held infinities, but no NaN." if given else " Its inputs were finite."
            self._fault("nonfinite-value", call, message, _FIX_VALUE)

    def _bad_parameters(self, call: WatchedCall) -> list[str]:
        return [
            name
            for name, figures in self._journal.values.items()
            if figures.nonfinite and parent_of(name) == call.name
        ]

    def gradient(self, call: WatchedCall | str, figures: Statistics, place: str, scale: float | None) -> None:
        """Takes the first gradient of a pass that is not finite. `call` made it, or else what a str names."""
        if self._found:
            return
        message = f"{_amount(figures)} of {place}."
        if scale is not None and scale > 1:
            message += f" The loss scale is {scale:g}, so the scaler will skip this step and lower it."
            self._add("nonfinite-grad", "note", call, message, "Look here only if the scale keeps falling.")
        else:
            self._fault("nonfinite-grad", call, f"{message} Every gradient before it was finite.", _FIX_GRAD)

    def _add(self, code: str, severity: Severity, call: WatchedCall | str, message: str, fix: str) -> Finding:
        finding = Finding(code, severity, label(call if isinstance(call, str) else call.name), message, fix)
        self._journal.add(finding)
        return finding

    def _fault(self, code: str, call: WatchedCall | str, message: str, fix: str) -> None:
        self._found = True
        if self._journal.steps[-1].number:
            message += f" This is step {self._journal.steps[-1].number}."
        finding = self._add(code, "error", call, message, fix)
        if self._journal.options.stop and code not in self._journal.options.ignored:
            error = _Stopped(
                f"Stopped at `{finding.where}`: {message}\n"
                f"Catch this error: its `.inputs` holds that call's tensor arguments, by path."
            )
            error.inputs = {} if isinstance(call, str) else dict(call._arguments or {})
            raise error


def _amount(figures: Statistics) -> str:
    kinds = " or ".join(sorted(figures._kinds, reverse=True))
    return f"There is {kinds} in {figures.nonfinite:,} of the {size_of(figures):,} elements"
