"""gradsmith's public names for PyTorch."""

from gradsmith.errors import needs_extra

with needs_extra("torch"):
    from gradsmith.frameworks.torch.layer import Layer
    from gradsmith.frameworks.torch.models.attaching import attach

__all__ = ["Layer", "attach"]
