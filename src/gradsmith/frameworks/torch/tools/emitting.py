"""The target "torch" of `gs.emit`: an op as a standalone module for PyTorch."""

from collections.abc import Sequence
from functools import partial

from gradsmith.adapters.emitting import drop_in, emitter, formulas
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.adapters.emitting.layers import LayerStyle, layer
from gradsmith.frameworks.torch.dialect import DIALECT

HELPERS = "gradsmith.frameworks.torch.tools.emitting_helpers", "gradsmith.frameworks.torch.portable"


def _declare(state: Sequence[drop_in.Owned]) -> list[str]:
    def one_of(one: drop_in.Owned) -> str:
        tensor = f"torch.tensor({one.literal}{', dtype=torch.bfloat16' * (one.dtype == 'bfloat16')})"
        parameter = f"torch.nn.Parameter({tensor}{', requires_grad=False' * (not one.trainable)})"
        return parameter if one.is_parameter else tensor

    return drop_in.in_containers(state, "torch.nn.Module()", one_of, lambda one: not one.is_parameter)


_OWNERSHIP = drop_in.Ownership(_declare, lambda one: drop_in.attribute(one.name))
# `torch.compile` guards on attributes, so an option may be assigned at any time.
LAYER = LayerStyle("torch.nn.Module", "forward(self, {})", _OWNERSHIP, is_frozen=False)
# If Dynamo looked inside, it would drop the rule under `torch.func.grad`.
_OPAQUE = "torch.compiler.allow_in_graph"


@emitter
class TorchEmitter:
    target, rank, helpers = "torch", 1, HELPERS

    def write(self, draft: Draft) -> str:
        runner = partial(formulas.usual_runner, spelling=formulas.Spelling(DIALECT), decorator=_OPAQUE)
        return draft.text("for PyTorch", [draft.function(runner), layer(draft, LAYER)])
