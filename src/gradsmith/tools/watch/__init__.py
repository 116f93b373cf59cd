"""`gs.watch`: where gradients flow, die and blow up.

`tracker` follows module calls, `backward` their gradients and `memory` what they save. All three write to a
`journal`. `nonfinite`, `health` and `silence` draw findings from it, and `run` shows it through `tables` and
`charts`.
"""

from collections.abc import Iterable
from typing import Any

from gradsmith.adapters import WATCHER
from gradsmith.errors import GradsmithError
from gradsmith.tools.model.tree import tree_of
from gradsmith.tools.report.finding import codes_to_ignore
from gradsmith.tools.watch.journal import Options
from gradsmith.tools.watch.run import WatchedRun

_CODES = (
    *("nonfinite-value", "nonfinite-grad", "blocked-grad", "vanishing-grad", "exploding-grad", "no-grad"),
    *("zero-grad", "late-parameter", "unseen", "compiled", "dropped-steps"),
)


def watch(
    model: Any,
    *,
    every: int | None = None,
    memory: bool = True,
    scaler: Any = None,
    stop: bool = False,
    ignore: Iterable[str] = (),
) -> WatchedRun:
    """Watches every module call of a torch Module or MindSpore Cell inside a `with` block.

    `every=N` watches one training step in N. `memory=False` leaves saved tensors alone. `scaler` is the loss
    scaler, if there is one. `stop=True` raises at the first NaN, with that call's `inputs` on the error.
    `ignore` lists the codes of findings that are intended.
    """
    tree = tree_of(model, "`gs.watch`", WATCHER)
    if every is not None and (isinstance(every, bool) or not hasattr(every, "__index__") or every < 1):
        raise GradsmithError(
            f"`every` is {every!r}, and must be a whole number of steps, from 1.\n"
            f"Write `every=100` to watch one step in a hundred."
        )
    if scaler is not None and tree.adapter.scale_of(scaler) is None:
        raise GradsmithError(
            f"`scaler` is a `{type(scaler).__name__}`, which has no loss scale.\n"
            f"Pass the `torch.amp.GradScaler` or the `mindspore.amp` loss scaler itself."
        )
    return WatchedRun(
        tree, Options(every, memory, scaler, stop, codes_to_ignore(ignore, _CODES, "`gs.watch`"))
    )
