"""How torch spells each primitive.

The source needs `torch`, and `fmod`, `reduced` and `number` from `portable`.
"""

from gradsmith.compiler import source

_SAME_NAME = "abs sqrt floor ceil round trunc exp expm1 log log1p tanh erf erfc sin cos atan isnan"
DIALECT = source.Dialect(
    {
        **source.OPERATORS,
        **source.REDUCED,
        **{name: f"torch.{name}(a)" for name in _SAME_NAME.split()},
        "ne": "~(a == b)",  # A DTensor of torch 2.9 has no `!=`.
        "where": "torch.where(a, b, c)",
        "power_of_two": "torch.exp2(a)",
        "pow": "torch.pow(a, b)",
        "fmod": "fmod(a, b)",
    },
    # As a Python number, a constant would not always round to the compute dtype first: torch turns `c / x`
    # into a reciprocal and a product.
    constant="number(a)",
)
