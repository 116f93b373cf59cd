"""The adapters through which the tools work on MXNet. Code that runs an op never imports them."""

MODEL_NAME = "an MXNet Block"
