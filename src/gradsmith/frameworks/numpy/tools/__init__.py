"""The adapters through which the tools work on NumPy. Code that runs an op never imports them."""
