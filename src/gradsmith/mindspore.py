"""gradsmith's public names for MindSpore."""

from gradsmith.errors import needs_extra

with needs_extra("mindspore"):
    from gradsmith.frameworks.mindspore.layer import Layer

__all__ = ["Layer"]
