"""`gs.record`: one forward and backward pass of a model, kept call by call.

`capture` records the pass, `rehearsal` makes sure that each call can be repeated, and `storage` holds the
file. A `trial` repeats one call on a model in a `harness`, and `verdict` judges it. `gs.diff` uses those too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradsmith.adapters import RECORDER
from gradsmith.adapters.undo import Undo
from gradsmith.errors import GradsmithError
from gradsmith.tools.model import nested
from gradsmith.tools.model.tree import tree_of
from gradsmith.tools.record.capture import captured, store
from gradsmith.tools.record.content import Arrays, Content, RecordedModule, Weight
from gradsmith.tools.record.harness import Harness, Loan, Sandbox
from gradsmith.tools.record.rehearsal import Rehearsal
from gradsmith.tools.record.storage import Recording
from gradsmith.tools.record.values import Stored, plain_settings


def record(model: Any, *args: Any, kwargs: Mapping[str, Any] | None = None, seed: int = 0) -> Recording:
    """Records `model(*args, **kwargs)` for `gs.diff`, and leaves the model as it was.

    `seed` fixes the upstream gradient and the model's own noise.
    """
    tree = tree_of(model, "`gs.record`", RECORDER)
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(type(key) is str for key in kwargs)):
        raise GradsmithError(f"`kwargs` is a `{type(kwargs).__name__}`.\nPass a dict of keyword arguments.")
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise GradsmithError(f"`seed` is {seed!r}.\nPass a whole number, from 0.")
    sandbox, arrays, arguments = Sandbox(tree), Arrays(), nested.arguments(args, kwargs or {})
    with Undo() as undo:
        sandbox.open(undo)
        harness = _harness(sandbox, arrays)
        harness.content.calls = captured(tree.adapter, harness, arrays, arguments, int(seed))
        harness.ends = harness.content.ends()
        Rehearsal(tree.adapter, harness, arrays).run()
    return Recording(harness.content)


def _harness(sandbox: Sandbox, arrays: Arrays) -> Harness:
    """A harness for the model as a port of itself, with a recording that has no calls yet."""
    tree, adapter = sandbox.tree, sandbox.adapter
    modules = {
        name: RecordedModule(
            [], type(one).__name__, adapter.is_training(one), plain_settings(adapter.settings_of(one))
        )
        for name, one in tree.modules.items()
    }
    for name, first in tree.first_names.items():
        modules[first].names.append(name)
    loans = []
    for names, member in tree.members():
        value = store(adapter, arrays, member.tensor)
        if not isinstance(value, Stored):
            raise GradsmithError(
                f"`{names[0]}` is a {value.kind}, which a recording cannot hold.\n"
                f"Record a model whose weights are real numbers, and are in memory."
            )
        loans.append(
            Loan(
                Weight(names, member.trainable, value, member.persistent),
                member,
                adapter.shape_of(member.tensor),
            )
        )
    content = Content(
        tree.framework, [*modules.values()], [loan.weight for loan in loans], [], arrays.__getitem__
    )
    return Harness(sandbox, content, tree.modules, loans, is_reference=True)
