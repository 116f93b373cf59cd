"""The adapters through which the tools work on TensorFlow. Code that runs an op never imports them."""
