"""The adapter through which `gs.record` takes a MindSpore Cell as the reference."""

from typing import Any, final

import mindspore as ms

from gradsmith import adapters
from gradsmith.frameworks.mindspore.tools import replaying


@final
class Recorder(replaying.Replayer, adapters.Recorder):
    """MindSpore's `Recorder`."""

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor._requires_grad)

    def random_state(self) -> bytes:
        """The state of `mint`'s generator. The older random operators each have a state of their own."""
        return bytes(ms.get_rng_state().asnumpy().tobytes())
