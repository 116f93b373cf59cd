"""The target "jax" of `gs.emit`: an op as a standalone function, since JAX has no layer class."""

from functools import partial

from gradsmith.adapters.emitting import emitter, formulas
from gradsmith.adapters.emitting.draft import Draft
from gradsmith.frameworks.jax.dialect import DIALECT

_HELPERS = "gradsmith.frameworks.jax.tools.emitting_helpers", "gradsmith.frameworks.jax.portable"


@emitter
class JaxEmitter:
    target, rank, helpers = "jax", 5, _HELPERS

    def write(self, draft: Draft) -> str:
        extra = ["key"] if draft.has_noise else []
        runner = partial(formulas.usual_runner, spelling=formulas.for_xla(DIALECT, "{}.shape"), extra=extra)
        return draft.text("for JAX", [draft.function(runner, extra=extra)])
