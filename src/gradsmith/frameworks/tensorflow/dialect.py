"""How TensorFlow spells each primitive.

The source needs `tf`, `floats.py`, `reduced` and `number`, which makes a 0-d tensor.
"""

from gradsmith.compiler import source

_SAME_NAME = "abs sqrt floor ceil round exp expm1 log log1p tanh erf erfc sin cos atan"
DIALECT = source.Dialect(
    {
        **source.OPERATORS,
        **source.REDUCED,
        **{name: f"tf.math.{name}(a)" for name in _SAME_NAME.split()},
        # In a graph, TensorFlow 2.22 rewrites `~(a < b)` as `a >= b`, which is wrong at NaN.
        "not": "tf.equal(a, False)",
        "isnan": "tf.math.is_nan(a)",
        "trunc": "tf.where(a < 0, tf.math.ceil(a), tf.math.floor(a))",
        "where": "tf.where(a, b, c)",
        "exponent": "exponent_of(a)",
        "power_of_two": "power_of_two(a)",
        "pow": "tf.pow(a, b)",
        "fmod": "tf.truncatemod(a, b)",
    },
    # A Python number would become float32 whatever the compute dtype.
    constant="number(a)",
    outline="a",
)
