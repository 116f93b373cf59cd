"""The catalogue: ready-made ops, written in the same language as yours."""

from gradsmith.ops.founding import elu, leaky_relu, lower_bound, prelu, rbf, rrelu, sign_ste

__all__ = ["elu", "leaky_relu", "lower_bound", "prelu", "rbf", "rrelu", "sign_ste"]

# Pickles name an op by its module, and only this one is public.
for _name in __all__:
    globals()[_name].__module__ = __name__
