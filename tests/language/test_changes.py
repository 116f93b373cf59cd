"""What an op does when a number that it has captured changes, or a fixed option never repeats."""

import gc
import math
import types
import weakref

import pytest

import gradsmith as gs

K = 2.0
TABLE = {"rates": [2.0]}
SETTINGS = types.SimpleNamespace(k=2.0)


class Constants:
    K = 2.0


def helper(x):
    return x * K


def with_closure():
    k = 2.0

    def change(patch):
        nonlocal k
        k = 3.0

    return (lambda x, *, n=1: x * k * n), change, "k"


def setting(name, value):
    return lambda patch: patch.setitem(globals(), name, value)


@pytest.mark.parametrize(
    ("function", "change", "name"),
    [
        (lambda x, *, n=1: x * K * n, setting("K", 3.0), "K"),
        (lambda x, *, n=1: sum(x * K for _ in range(n)), setting("K", 3), "K"),
        (lambda x, *, n=1: helper(x) * n, setting("K", 3.0), "K"),
        (lambda x, *, n=1: x * SETTINGS.k * n, lambda patch: patch.setattr(SETTINGS, "k", 3.0), "SETTINGS.k"),
        (lambda x, *, n=1: x * SETTINGS.k * n, setting("SETTINGS", types.SimpleNamespace(k=3)), "SETTINGS.k"),
        (
            lambda x, *, n=1: x * Constants.K * n,
            lambda patch: patch.setattr(Constants, "K", 3),
            "Constants.K",
        ),
        (
            lambda x, *, n=1: x * TABLE["rates"][0] * n,
            lambda patch: patch.setitem(TABLE, "rates", [3]),
            "TABLE",
        ),
        with_closure(),
    ],
)
def test_an_op_keeps_one_value_and_warns_once(function, change, name, monkeypatch):
    op = gs.op(function)
    assert op(1.0) == 2
    change(monkeypatch)
    with pytest.warns(UserWarning, match=f"reads `{name}.*from 2.0 to 3.*keeps 2.0"):
        assert op(1.0) == 2
    assert (op(1.0, n=2), op.vjp(1.0, 1.0, n=3)) == (4, (6,))
    # The user's own variable is left as it was.
    assert function(1.0) == 3


def test_a_rule_keeps_it_too(monkeypatch):
    op = gs.op(lambda x, *, n=1: x).with_grad(lambda dy, x, *, n: dy * K)
    op(1.0)
    monkeypatch.setitem(globals(), "K", 3.0)
    with pytest.warns(UserWarning, match="reads `K`"):
        assert op.vjp(1.0, 1.0, n=2) == (2,)


def test_an_equal_or_deleted_number_is_no_change(monkeypatch):
    op = gs.op(lambda x: x * K * math.pi)
    op(1.0)
    monkeypatch.setitem(globals(), "K", float("2"))
    assert op(1.0) == 2 * math.pi
    monkeypatch.delitem(globals(), "K")
    assert op(1.0) == 2 * math.pi


def test_an_int_option_that_never_repeats_warns_and_is_forgotten():
    op = gs.op(lambda x, *, bits=4, step=0: x * step)
    first = weakref.ref(op._definition.bind((1.0,), {"step": 0})[0].graph)
    with pytest.warns(UserWarning, match=r"(?s)int option `step`.*`step: float`") as caught:
        results = [op(1.0, step=step) for step in range(200)]
    gc.collect()
    assert (results, len(caught), first()) == (list(range(200)), 1, None)
