"""gradsmith's public names for MXNet. Importing this also lets MXNet load models that hold gradsmith ops."""

from gradsmith.errors import needs_extra

with needs_extra("mxnet"):
    from gradsmith.frameworks.mxnet.extension import library as _extension
    from gradsmith.frameworks.mxnet.layer import Layer
    from gradsmith.frameworks.mxnet.leaky import LeakyReLU

__all__ = ["Layer", "LeakyReLU"]

_extension.unavailable()
