"""The adapters through which the tools work on JAX. Code that runs an op never imports them."""
