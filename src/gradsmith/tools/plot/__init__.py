"""`op.plot`: the curves of an op's value and gradients."""
