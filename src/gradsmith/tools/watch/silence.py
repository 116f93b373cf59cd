"""Findings about gradients and results that are all zero in every step, with the cause where one is seen."""

from collections.abc import Iterator, Mapping, Sequence

from gradsmith.tools.model.tree import label, parent_of
from gradsmith.tools.report import Finding
from gradsmith.tools.watch import health
from gradsmith.tools.watch.journal import Journal, WatchedCall
from gradsmith.tools.watch.statistics import Statistics, size_of

_FIX_SILENT = "If it should fire, lower its threshold, or raise the weights or the inputs before it."
_FIX_HERE = (
    "Look for a comparison or a rounding with no surrogate, or inputs that all miss a surrogate's window."
)
_FIX_LATER = "Look after it for a rounding with no surrogate, a factor of zero, or a loss that is flat."


def of_run(journal: Journal, found: Sequence[Finding]) -> Iterator[Finding]:
    """The `zero-grad` findings of a run, without those that `found` explains already."""
    if any(one.severity == "error" for one in found):
        return
    by_module = health.calls_by_module([call for step in journal.steps for call in step.calls])
    blocked = {one.where for one in found if one.code == "blocked-grad" and one.severity == "warning"}
    # A weight that starts at zero, as in LoRA, opens the way for the others after one step.
    closed = [name for name, values in journal.values.items() if _starts_closed(name, values, journal)]
    silent = [name for name, calls in by_module.items() if name not in journal.fired and _could_fire(calls)]
    order, named = {name: place for place, name in enumerate(by_module)}, set()
    for name in (name for name in journal.values if name in journal.grads and name not in journal.moved):
        owner = parent_of(name)
        while owner and owner not in by_module:
            owner = parent_of(owner)
        calls = by_module.get(owner, [])
        arriving = [one for call in calls for one in call.output_grads.values() if one.norm]
        empty = _empty_arguments(calls)
        if not arriving:
            if blocked or closed:
                continue
            cause, fix = "No gradient reaches its module either.", _FIX_LATER
        elif empty:
            source = next((one for one in reversed(silent) if order[one] < order[owner]), None)
            # Otherwise the zeros are a first state, or come from a weight that starts at zero.
            if source is None or source in blocked or source in map(parent_of, closed):
                continue
            named.add(source)
            cause, fix = f"Its input is all zero, since `{source}` never fires.", _FIX_SILENT
        elif _holds(owner, closed) or _cancels(name, arriving) or label(owner) in blocked:
            continue
        else:
            cause, fix = "Gradient does reach its module, and is lost inside it.", _FIX_HERE
        yield Finding("zero-grad", "warning", name, f"Its gradient is all zero in every step. {cause}", fix)
    for name in silent:
        if name not in {*named, *map(parent_of, closed)} and label(name) not in blocked:
            message = "It never fires: its result is all zero in every call, though its input is not."
            yield Finding("zero-grad", "warning", label(name), message, _FIX_SILENT)


def _starts_closed(name: str, values: Statistics, journal: Journal) -> bool:
    """Whether this is a factor that is zero and will move. A vector of zeros is mostly an offset."""
    words = name.rpartition(".")[2].lower()
    is_factor = len(values.shape) > 1 or any(
        word in words for word in ("weight", "gamma", "alpha", "gate", "scale")
    )
    return values.norm == 0 and name in journal.moved and is_factor and "bias" not in words


def _holds(module: str, parameters: Sequence[str]) -> bool:
    return any(not module or name.startswith(f"{module}.") for name in parameters)


def _could_fire(calls: Sequence[WatchedCall]) -> bool:
    """Whether a module is an innermost one that turns data into as many values, which have a gradient."""
    pairs = [(*call.inputs.values(),)[:1] + (*call.outputs.values(),)[:1] for call in calls if call._is_layer]
    fed = [pair for pair in pairs if len(pair) == 2 and pair[0].norm > 0 and pair[0].shape == pair[1].shape]
    return any(size_of(result) > 1 for _, result in fed) and any(call.output_grads for call in calls)


def _empty_arguments(calls: Sequence[WatchedCall]) -> list[str]:
    first: Mapping[str, Statistics] = calls[0].inputs if calls else {}
    return [
        path for path in first if all(path in call.inputs and call.inputs[path].norm == 0 for call in calls)
    ]


def _cancels(name: str, arriving: Sequence[Statistics]) -> bool:
    """Whether this is a bias whose gradients add up to zero, as they do before a normalisation."""
    return "bias" in name and all(abs(one.mean) <= 1e-3 * one.std for one in arriving)
