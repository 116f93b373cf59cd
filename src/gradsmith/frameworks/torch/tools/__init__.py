"""The adapters through which the tools work on PyTorch. Code that runs an op never imports them."""

MODEL_NAME = "a torch Module"
