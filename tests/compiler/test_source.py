import math
import traceback

import numpy as np
import pytest

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph, apply, const, leaf, where
from gradsmith.compiler.primitives import BASIC
from gradsmith.frameworks.torch import portable
from gradsmith.kernels.cpu import expression

DIALECT = source.Dialect({**source.OPERATORS, "where": "np.where(a, b, c)", "log": "math.log(a)"})


def compiled(name, inputs, *outputs):
    return source.function(Graph(name, inputs, outputs), DIALECT, {"np": np, "math": math})


@pytest.mark.parametrize("back_end", [portable.DIALECT.templates, expression.INSTRUCTIONS])
def test_back_ends_have_every_basic_primitive(back_end):
    assert BASIC - set(back_end) == set()


@pytest.mark.parametrize("name", ["np", "lambda", "x): raise SystemExit #", "1st", "", "π", "t", "float"])
def test_any_name_is_safe(name):
    a, b = leaf(name), leaf(name)
    difference = a - b
    assert compiled(name, (a, b), where(difference < math.inf, difference, 0))(5.0, 3.0) == (2,)


def test_precedence_and_special_constants_survive():
    x = leaf("x")
    results = compiled(
        "f", (x,), x - (x - 1), -(x + 1) * -2, x * math.nan, x * -0.0, const(True), const(False)
    )(3.0)
    assert repr(results) == "(1.0, 8.0, nan, -0.0, True, False)"


def test_tracebacks_show_generated_lines():
    x = leaf("x")
    with pytest.raises(ValueError, match=r"domain|positive") as raised:
        compiled("f", (x,), apply("log", x))(-1.0)
    assert "math.log(x)" in "".join(traceback.format_tb(raised.tb))
