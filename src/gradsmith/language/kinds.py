"""The table that tells which framework a type belongs to, without importing any framework."""

# The top-level module of a type -> its folder in `gradsmith.frameworks`.
FRAMEWORKS = {
    "numpy": "numpy",
    "torch": "torch",
    "mindspore": "mindspore",
    "mxnet": "mxnet",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tensorflow",
    "keras": "keras",
}


def framework_of(kind: type) -> str | None:
    """The framework that defines `kind` or one of its bases: a tensor, layer or function class."""
    for base in kind.__mro__:
        name = FRAMEWORKS.get(str(base.__module__).partition(".")[0])
        if name is not None:
            return name
    return None
