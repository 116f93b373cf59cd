"""The adapter through which `gs.record` takes a torch Module as the reference."""

from typing import final

import torch

from gradsmith import adapters
from gradsmith.frameworks.torch.tools import models, replaying


@final
class Recorder(replaying.Replayer, adapters.Recorder):
    """torch's `Recorder`."""

    def needs_gradient(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def random_state(self) -> bytes:
        others = [module.get_rng_state(index) for module, index in models.accelerators()]
        return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *others))
