"""Our spelling of the functions that users know from other libraries, for error messages."""

import importlib

_SPELLINGS = {
    **dict.fromkeys(("abs", "absolute", "fabs"), "abs(x)"),
    **dict.fromkeys(("pow", "power"), "x ** y"),
    "add": "x + y",
    **dict.fromkeys(("sub", "subtract"), "x - y"),
    **dict.fromkeys(("mul", "multiply"), "x * y"),
    **dict.fromkeys(("div", "divide"), "x / y"),
    **dict.fromkeys(("mod", "remainder"), "x % y"),
    **dict.fromkeys(("neg", "negative"), "-x"),
    "floor_divide": "x // y",
    "reciprocal": "1 / x",
    "square": "x * x",
    "logical_and": "a & b",
    "logical_or": "a | b",
    "logical_not": "~a",
    "relu": "gs.maximum(x, 0)",
    "max": "gs.maximum",
    "min": "gs.minimum",
    "clamp": "gs.clip",
    "detach": "gs.stop_gradient",
    "arctan": "gs.atan",
    "tan": "gs.sin(x) / gs.cos(x)",
    "rint": "gs.round",
    "float": "gs.where(condition, 1, 0)",
    **dict.fromkeys(("masked_fill", "select"), "gs.where"),
    **dict.fromkeys(("rand", "rand_like"), "gs.uniform()"),
    **dict.fromkeys(("randn", "randn_like"), "gs.normal()"),
    "frexp": "gs.exponent",
}


def spelling_of(name: str) -> str | None:
    """What to write in an op for another library's function or method, if there is anything."""
    name = name.removeprefix("special_").rstrip("_")
    # By name, because the maths is built on the traced value, whose errors ask this.
    function = vars(importlib.import_module("gradsmith")).get(name)
    is_ours = name.islower() and str(getattr(function, "__module__", "")).startswith("gradsmith.language.")
    is_ours = is_ours and name != "config"
    return f"gs.{name}" if is_ours else _SPELLINGS.get(name)
