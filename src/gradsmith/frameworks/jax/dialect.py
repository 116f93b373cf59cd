"""How JAX spells each primitive. The source needs `jnp`, `lax` and `number`, which makes a 0-d array."""

from gradsmith.compiler import source

_IN_JNP = "abs sqrt floor ceil round trunc exp expm1 log log1p sin cos atan isnan"
DIALECT = source.Dialect(
    {
        **source.OPERATORS,
        **{name: f"jnp.{name}(a)" for name in _IN_JNP.split()},
        # XLA's own is up to 4 ULP off next to 1, where the gradient, 1 - y * y, has few bits to spare.
        "tanh": "jnp.where(abs(a) < 1, jnp.tanh(a), jnp.sign(a) * (1 - 2 / (jnp.exp(2 * abs(a)) + 1)))",
        "sigmoid": "lax.logistic(a)",
        "erf": "lax.erf(a)",
        "erfc": "lax.erfc(a)",
        "where": "jnp.where(a, b, c)",
        "pow": "jnp.power(a, b)",
        "fmod": "jnp.fmod(a, b)",
    },
    # Between two Python numbers, `where` would give the default dtype and not the compute dtype.
    constant="number(a)",
)
