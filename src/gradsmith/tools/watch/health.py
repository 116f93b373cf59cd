"""Findings about gradients that are finite, but missing, blocked, too small or too large."""

import inspect
from collections.abc import Iterator, Mapping

from gradsmith.adapters import Watcher
from gradsmith.tools.model.tree import Tree, label, parent_of
from gradsmith.tools.report import Finding, Severity
from gradsmith.tools.watch.journal import KEPT_CALLS, Journal, TrainingStep, WatchedCall
from gradsmith.tools.watch.statistics import Statistics

# ReLU and dropout block about half, and a sparse code much more.
BLOCKED = 0.99
# One call of a reused module is judged alone only with this many elements, since a few are blocked by chance.
_ENOUGH = 100
# As multiples of the gradient's norm at the model's result.
VANISHING, EXPLODING = 1e-6, 1e4
# For one element of a parameter's gradient.
HUGE = 1e6


def of_step(step: TrainingStep) -> Iterator[Finding]:
    by_module = calls_by_module(step.calls)
    yield from _blocked(by_module, step.grads)
    gradients = (
        one for call in step.calls for one in (*call.output_grads.values(), *call.input_grads.values())
    )
    if any(one.nonfinite for one in gradients):
        return
    top = max((largest_norm(call.output_grads) for call in step.calls if call._parent is None), default=0.0)
    if top:
        yield from _vanishing(by_module, top)
        yield from _exploding(step, top)


def calls_by_module(calls: list[WatchedCall]) -> dict[str, list[WatchedCall]]:
    result: dict[str, list[WatchedCall]] = {}
    for call in calls:
        result.setdefault(call.name, []).append(call)
    return result


def largest_norm(gradients: Mapping[str, Statistics]) -> float:
    return max((figures.norm for figures in gradients.values() if figures.norm > 0), default=0.0)


def blocked_share(calls: list[WatchedCall]) -> float | None:
    arriving = sum(call._live[0] for call in calls if call.blocked is not None)
    return sum((call.blocked or 0) * call._live[0] for call in calls) / arriving if arriving else None


def _is_blocked(calls: list[WatchedCall]) -> bool:
    # A module that moves its elements about, such as a shift, may only seem to block a sparse gradient.
    arriving, leaving = (sum(call._live[side] for call in calls) for side in (0, 1))
    return (blocked_share(calls) or 0) >= BLOCKED and leaving <= arriving * (1 - BLOCKED) + 1e-9


def _blocked(
    by_module: Mapping[str, list[WatchedCall]], grads: Mapping[str, Statistics]
) -> Iterator[Finding]:
    guilty: dict[str, list[WatchedCall]] = {}
    for name, calls in by_module.items():
        alone = [call for call in calls if call._live[0] >= _ENOUGH and _is_blocked([call])]
        if found := calls if _is_blocked(calls) else alone:
            guilty[name] = found
    enclosing: set[WatchedCall] = set()
    for call in (call for calls in guilty.values() for call in calls):
        while call._parent is not None and call._parent not in enclosing:
            call = call._parent
            enclosing.add(call)
    for name, calls in guilty.items():
        if enclosing.issuperset(calls):
            continue
        message = f"{blocked_share(calls):.1%} of the non-zero gradient that reaches it leaves as zero"
        message += (
            f", in {len(calls)} of its {len(by_module[name])} calls." if len(by_module[name]) > 1 else "."
        )
        inside = [one for key, one in grads.items() if parent_of(key) == name]
        # A layer that starts at zero, as in LoRA or a residual branch, has its weights' gradient to open it.
        if any(one.norm > 0 for one in inside) and all(_is_silent(call) for call in calls):
            yield Finding(
                "blocked-grad", "note", label(name), message, "That is usual for zero initial weights."
            )
        else:
            fix = "Look for dead units, inputs outside a surrogate's window, a bare rounding, or a detach."
            yield Finding("blocked-grad", "warning", label(name), message, fix)


def _is_silent(call: WatchedCall) -> bool:
    return all(figures.norm == 0 for figures in call.outputs.values())


def _leaving(call: WatchedCall) -> float:
    return largest_norm(call.input_grads) or largest_norm(call.output_grads)


def _vanishing(by_module: Mapping[str, list[WatchedCall]], top: float) -> Iterator[Finding]:
    """Reports a faint gradient only if no earlier layer has more: a branch may be scaled down on purpose."""
    faint: list[tuple[str, float]] = []
    for name, calls in by_module.items():
        best = max(_leaving(call) for call in calls if call._is_leaf) if calls[0]._is_leaf else 0
        if best >= top * VANISHING:
            break
        if best:
            faint.append((name, best))
    fix = "Use activations that do not saturate, an initialisation that keeps variance, or residual paths."
    if faint:
        name, best = faint[-1]
        message = f"Here the gradient's norm falls to {best / top:.1e} of that at the model's result"
        message += f", and at `{label(faint[0][0])}` to {faint[0][1] / top:.1e}." if len(faint) > 1 else "."
        yield Finding("vanishing-grad", "warning", label(name), message, fix)
        return
    for name, calls in by_module.items():
        first, last = (largest_norm(call.output_grads) for call in (calls[0], calls[-1]))
        if 0 < first < last * VANISHING:
            message = (
                f"The first of its {len(calls)} calls gets {first / last:.1e} of the last one's gradient."
            )
            yield Finding("vanishing-grad", "note", label(name), message, "It cannot learn over such a span.")
            return


def _exploding(step: TrainingStep, top: float) -> Iterator[Finding]:
    fix = "Lower the initial weights or the learning rate, normalise, or clip the gradient."
    for call in reversed(step.calls):
        arriving, leaving = largest_norm(call.output_grads), largest_norm(call.input_grads)
        if max(arriving, leaving) > top * EXPLODING:
            # If it was too large on arrival, the caller's own code has made it so.
            culprit = call._parent if arriving > top * EXPLODING and call._parent else call
            peak = max(max(_leaving(one), largest_norm(one.output_grads)) for one in step.calls)
            message = (
                f"Here the gradient's norm grows to {max(arriving, leaving) / top:.1e} times that at the "
                f"model's result. Its peak is {peak / top:.1e} times."
            )
            yield Finding("exploding-grad", "warning", label(culprit.name), message, fix)
            return
    sizes = {name: max(-one.min, one.max) for name, one in step.grads.items() if not one.nonfinite}
    if huge := [name for name, size in sizes.items() if size > HUGE]:
        name = max(huge, key=sizes.__getitem__)
        message = f"Its gradient reaches {sizes[name]:.1e}."
        yield Finding(
            "exploding-grad", "warning", name, message, f"{fix} With a loss scaler, pass `scaler=`."
        )


def of_run(journal: Journal, tree: Tree[Watcher]) -> Iterator[Finding]:
    calls = [call for step in journal.steps for call in step.calls]
    if not calls:
        yield _unseen(
            "error",
            "No module of the model was called in Python inside the `with` block.",
            "Call `model(x)` there: not its `forward` or `construct`, a copy, or code under `ms.jit`.",
        )
        return
    called = {call.name for call in calls}
    yield from _compiled(tree)
    if journal.expects_grads:
        yield from _missing(journal, tree, calls, called)
    elif not journal.saw_backward:
        message = "No backward pass reached the model, so there are no gradients to show."
        yield _unseen("note", message, "Run backward inside the `with` block too.")
    if journal.forgotten and not journal.options.every:
        message = f"The first {journal.forgotten:,} steps were dropped, to keep about {KEPT_CALLS:,} calls."
        yield Finding("dropped-steps", "note", label(""), message, "Pass `every=` for long training.")


def _compiled(tree: Tree[Watcher]) -> Iterator[Finding]:
    reasons = {name: tree.adapter.compiled(module) for name, module in tree.modules.items()}
    for name, reason in reasons.items():
        if reason and not (name and reasons.get(parent_of(name))):
            yield Finding("compiled", "note", label(name), reason, "")


def _missing(
    journal: Journal, tree: Tree[Watcher], calls: list[WatchedCall], called: set[str]
) -> Iterator[Finding]:
    cut = next((call.name for call in calls if call._cuts), None)
    for member in journal.members:
        name = member.names[0]
        if not member.trainable or name in journal.reached:
            continue
        owner, _, attribute = name.rpartition(".")
        if method := _own_loss(type(tree.modules.get(owner)), attribute):
            message = f"It got no gradient. Forward does not train it, and `{method}` seems to."
            fix = "Make sure that training goes backward from that loss too."
            yield Finding("no-grad", "note", name, message, fix)
            continue
        message = "This parameter is trainable, and got no gradient."
        if called.isdisjoint(map(parent_of, member.names)):
            message += " Its module was never called."
        elif cut is not None:
            message += f" The result of `{label(cut)}` is cut off from the graph."
        fix = "Look for a detach, a `no_grad` or an unused result after it. Freeze it if it should not learn."
        yield Finding("no-grad", "warning", name, message, fix)


def _own_loss(kind: type, attribute: str) -> str | None:
    """The name of a module's loss method that reads this attribute, where its forward method does not.

    Such a parameter belongs to a second objective, as the quantiles of an entropy bottleneck do. One that
    forward reads itself is meant to learn there, even if a penalty reads it too.
    """

    def reads(name: str) -> bool:
        method = inspect.unwrap(one) if inspect.isfunction(one := getattr(kind, name, None)) else None
        return inspect.isfunction(method) and attribute in method.__code__.co_names

    losses = [name for name in dir(kind) if "loss" in name.lower() and reads(name)]
    return (
        f"{kind.__name__}.{losses[0]}" if losses and not reads("forward") and not reads("construct") else None
    )


def transformed() -> Finding:
    message = "Calls under `torch.func` or a tracer have no values to read, and are left out."
    return _unseen("note", message, "Watch a plain call of the model.")


def _unseen(severity: Severity, message: str, fix: str) -> Finding:
    return Finding("unseen", severity, label(""), message, fix)
