"""gradsmith's public names for Keras. Importing this also lets Keras load a model that uses an op."""

from gradsmith.errors import needs_extra

with needs_extra("keras"):
    from gradsmith.frameworks.keras.layer import Layer

__all__ = ["Layer"]
