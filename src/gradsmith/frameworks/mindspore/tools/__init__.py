"""The adapters through which the tools work on MindSpore. Code that runs an op never imports them."""

MODEL_NAME = "a MindSpore Cell"
