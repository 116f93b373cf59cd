"""The target "torch" of `gs.emit`: an op as a standalone module for PyTorch."""

from functools import partial

from gradsmith.adapters.emitting import emitter, formulas
from gradsmith.adapters.emitting.draft import Draft, LayerStyle
from gradsmith.frameworks.torch.dialect import DIALECT

HELPERS = "gradsmith.frameworks.torch.tools.emitting_helpers", "gradsmith.frameworks.torch.portable"
# `torch.compile` guards on attributes, so an option may be assigned at any time.
LAYER = LayerStyle("torch.nn.Module", "forward(self, {})", is_frozen=False)
# If Dynamo looked inside, it would drop the rule under `torch.func.grad`.
_OPAQUE = "torch.compiler.allow_in_graph"


@emitter
class TorchEmitter:
    target, rank, helpers = "torch", 1, HELPERS

    def write(self, draft: Draft) -> str:
        runner = partial(formulas.usual_runner, spelling=formulas.Spelling(DIALECT), decorator=_OPAQUE)
        return draft.text("for PyTorch", [draft.function(runner), draft.layer(LAYER)])
