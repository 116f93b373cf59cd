"""The traced value that an op's function computes with, and what it says when Python asks for more."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gradsmith.compiler.graph import Node, apply, const, where
from gradsmith.compiler.primitives import PRIMITIVES
from gradsmith.language.kinds import framework_of
from gradsmith.language.scope import Misuse, current
from gradsmith.language.spellings import spelling_of

_OPERATOR_UFUNCS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "power",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "bitwise_and": "and",
    "bitwise_or": "or",
}
_ELEMENTWISE = (
    "An op sees one element at a time, with no shape or dtype. To reduce, use `gs.sum`, `gs.mean`, "
    "`gs.amax` or `gs.amin`. Do anything else outside the op, and pass the result as another input."
)


class _NoSuchMethod(Misuse, AttributeError):
    """The error for a tensor method on a traced value. It is an AttributeError too, for `hasattr`."""


def _operator(name: str) -> Callable[[TracedValue, Any], TracedValue]:
    return lambda self, other: compute(name, self, other)


def _reflected(name: str) -> Callable[[TracedValue, Any], TracedValue]:
    return lambda self, other: compute(name, other, self)


class TracedValue:
    """The stand-in for a tensor while an op is traced. It stands for every element at once."""

    __slots__ = ("_node", "_scope")

    def __init__(self, node: Node):
        self._node = node
        self._scope = current()

    def __repr__(self) -> str:
        return "<traced value>"

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __hash__(self) -> NoReturn:
        raise Misuse(
            "looks a traced value up in a dict, a set or a cache, where it would match no number",
            "Inputs and float options are not known until the op runs. Choose with `gs.where(s == 2, a, b)`, "
            "or look up an option that is a bool, int, str or None.",
        )

    def __eq__(self, other: object) -> Any:
        # `if clip == "auto"` has an answer even when `clip` is a run-time scalar.
        return False if other is None or isinstance(other, str) else compute("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None or isinstance(other, str) else compute("ne", self, other)

    def __neg__(self) -> TracedValue:
        return compute("neg", self)

    def __pos__(self) -> TracedValue:
        return self

    def __abs__(self) -> TracedValue:
        return compute("abs", self)

    def __invert__(self) -> TracedValue:
        return compute("not", self)

    def __bool__(self) -> NoReturn:
        fix = (
            "An op runs on every element at once, so write `gs.where(x > 0, a, b)`, `(0 < x) & (x < 1)`, "
            "`a | b`, `~a`, `gs.maximum(a, b)` or `gs.minimum(a, b)`."
        )
        if self._node.leaves.isdisjoint(self._scope.inputs):
            fix = (
                "A float option is not known until the op runs, so choose with `gs.where`, or branch on an "
                "option that is a bool, int, str or None."
            )
        mistake = (
            "uses Python's `if`, `and`, `or`, `not`, `max()`, `min()` or a chained comparison on a traced "
            "value"
        )
        raise Misuse(mistake, fix)

    def __float__(self) -> NoReturn:
        raise Misuse(
            "turns a traced value into a Python number, as `math.exp`, `float()` and `range()` do",
            "Inputs and float options are not known until the op runs, so use gradsmith's own functions, "
            "such as `gs.exp`.",
        )

    __int__ = __index__ = __float__

    def __getitem__(self, index: object) -> NoReturn:
        raise Misuse("indexes a traced value", f"{_ELEMENTWISE} To pick by a mask, use `gs.where`.")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise Misuse("assigns into a traced value by indexing", "Write `x = gs.where(mask, value, x)`.")

    def __iter__(self) -> NoReturn:
        raise Misuse("iterates over a traced value, as a reduction like `sum()` does", _ELEMENTWISE)

    def __len__(self) -> NoReturn:
        raise Misuse("takes the length of a traced value", _ELEMENTWISE)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _NoSuchMethod(f"uses `.{name}` on a traced value", _instead_of(name))

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise Misuse("turns a traced value into an array", _ELEMENTWISE)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> TracedValue:
        # This is how `np.sqrt(2) * x` arrives. Comparisons wrap the scalar in a 0-d array first.
        if method == "__call__" and not kwargs and ufunc.__name__ in _OPERATOR_UFUNCS:
            name = _OPERATOR_UFUNCS[ufunc.__name__]
            if name in ("lt", "le", "gt", "ge", "eq", "ne") and isinstance(args[0], np.ndarray):
                args = (args[0][()], *args[1:])
            return compute(name, *args)
        raise _foreign("np", ufunc.__name__)

    def __array_function__(self, function: Any, *rest: object) -> NoReturn:
        raise _foreign("np", function.__name__)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        if args and framework_of(type(args[0])):
            raise _captured()
        raise _foreign("torch", getattr(function, "__name__", "function"))


def _instead_of(name: str) -> str:
    spelling = spelling_of(name)
    if spelling is not None:
        return f"An op has to run in every framework, so write `{spelling}`."
    return f"Use operators and gradsmith's own functions. {_ELEMENTWISE}"


def _foreign(library: str, name: str) -> Misuse:
    return Misuse(f"calls `{library}.{name}` on a traced value", _instead_of(name))


def _captured() -> Misuse:
    return Misuse(
        "uses a tensor captured from outside",
        "It would be frozen into the op and get no gradient, so pass it as another input.",
    )


def node_of(value: object) -> Node:
    """The node of a traced value or a number, as it stands: a float or a condition."""
    if isinstance(value, TracedValue):
        if value._scope is not current():
            raise Misuse(
                "uses a traced value that belongs to another op or call",
                "Its gradient would be lost, so pass it as an input.",
            )
        return value._node
    if isinstance(value, bool | np.bool_):
        return const(bool(value))
    if isinstance(value, numbers.Real):
        return const(as_float(value))
    if framework_of(type(value)) and not isinstance(value, np.generic):
        raise _captured()
    raise Misuse(
        f"computes with a `{type(value).__name__}`", "Only traced values and real numbers can be used."
    )


def as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # an int too large for any float dtype
        return float("inf") if number > 0 else float("-inf")


def float_node(value: object) -> Node:
    node = node_of(value)
    return where(node, 1, 0) if node.is_condition else node


def _condition_node(value: object) -> Node:
    # A bool tensor arrives as floats, and must still work as a mask.
    node = node_of(value)
    return node if node.is_condition else apply("ne", node, 0)


def _refuse_inverted_bool(primitive: str, arguments: Sequence[object]) -> None:
    """Refuses an int that looks like `~flag`: `~True` is -2 and `~False` is -1, and both count as true."""
    fix = "For a bool, write `not flag`: `~flag` is -2 or -1. For an int, write `n != 0`."
    for place, value in enumerate(arguments):
        if isinstance(value, numbers.Integral):
            if primitive in ("and", "or") and value not in (0, 1):
                raise Misuse(f"uses the int {value} in `&` or `|`", fix)
            if primitive == "where" and place == 0 and value in (-2, -1):
                raise Misuse(f"uses the int {value} as the condition of `gs.where`", fix)


def compute(primitive: str, *arguments: object) -> TracedValue:
    current().grow(1)
    _refuse_inverted_bool(primitive, arguments)
    conditions = PRIMITIVES[primitive].conditions
    nodes = [*map(_condition_node, arguments[:conditions]), *map(float_node, arguments[conditions:])]
    return TracedValue(apply(primitive, *nodes))
