"""The code that makes subjects of parts. A part is an op that other code has called, with its arguments."""
