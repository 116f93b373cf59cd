"""How JAX spells each primitive.

The source needs `jnp`, `lax`, `floats.py`, `reduced` and `number`, which makes a 0-d array.
"""

from gradsmith.compiler import source

_IN_JNP = "abs sqrt floor ceil round trunc exp expm1 log log1p tanh sin cos atan isnan"
DIALECT = source.Dialect(
    {
        **source.OPERATORS,
        **source.REDUCED,
        **{name: f"jnp.{name}(a)" for name in _IN_JNP.split()},
        "sigmoid": "lax.logistic(a)",
        "erf": "lax.erf(a)",
        "erfc": "lax.erfc(a)",
        "where": "jnp.where(a, b, c)",
        "exponent": "exponent_of(a)",
        "power_of_two": "power_of_two(a)",
        "pow": "jnp.power(a, b)",
        "fmod": "jnp.fmod(a, b)",
    },
    # Between two Python numbers, `where` would give the default dtype and not the compute dtype.
    constant="number(a)",
)
