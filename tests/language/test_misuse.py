"""What the language lacks gets an error that names the op, the place, the cause and the fix."""

import math

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.compiler.formula import SIZE_LIMIT

ARRAY, TENSOR = np.ones(3), torch.ones(3)


def assign(x):
    x[x > 0] = 1
    return x


MISUSES = {
    "if": (lambda x: x if x > 0 else 0, "Python's `if`", "gs.where"),
    "and": (lambda x: x > 0 and x < 1, "`and`", r"\(0 < x\) & \(x < 1\)"),
    "not": (lambda x: not x, "`not`", "~a"),
    "max": (lambda x: max(x, 0), r"`max\(\)`", "gs.maximum"),
    "chained comparison": (lambda x: 0 < x < 1, "chained comparison", "&"),
    "torch.exp": (lambda x: torch.exp(x), "`torch.exp`", "`gs.exp`"),
    "torch.clamp": (lambda x: torch.clamp(x, 0, 1), "`torch.clamp`", "`gs.clip`"),
    "np.exp": (lambda x: np.exp(x), "`np.exp`", "`gs.exp`"),
    "np.where": (lambda x: np.where(x > 0, x, 0), "`np.where`", "`gs.where`"),
    "math.exp": (lambda x: math.exp(x), "`math.exp`", "`gs.exp`"),
    "method": (lambda x: x.exp(), r"`\.exp`", "`gs.exp`"),
    "captured tensor": (lambda x: x * TENSOR, "captured from outside", "another input"),
    "captured tensor first": (lambda x: TENSOR * x, "captured from outside", "another input"),
    "captured array first": (lambda x: ARRAY * x, "captured from outside", "another input"),
    "captured in a function": (lambda x: gs.maximum(x, TENSOR), "captured from outside", "another input"),
    "captured in a nested op": (lambda x: gs.ops.prelu(x, TENSOR), "captured from outside", "another input"),
    "indexing": (lambda x: x[0], "indexes", "outside the op"),
    "assignment": (assign, "assigns", "gs.where"),
    "x.sum()": (lambda x: x.sum(), r"`\.sum`", "write `gs.sum`"),
    "sum(x)": (lambda x: sum(x), "reduction", "`gs.sum`"),
    "np.mean": (lambda x: np.mean(x), "`np.mean`", "write `gs.mean`"),
    "torch.sum": (lambda x: torch.sum(x), "`torch.sum`", "write `gs.sum`"),
    "shape": (lambda x: x.shape, r"`\.shape`", "no shape"),
    "empty tuple": (lambda x: (), r"returns \(\)", "a tuple of them"),
    "None in a tuple": (lambda x: (x, None), "returns .*None", "`return`"),
    "None": (lambda x: None, "returns None", "`return`"),
    "complex": (lambda x: x * 1j, "`complex`", "real numbers"),
    "round()": (lambda x: round(x), "outside gradsmith's language", "gradsmith's own functions"),
    "xor": (lambda x: (x > 0) ^ (x > 1), "outside gradsmith's language", "gradsmith's own functions"),
    "unknown format": (lambda x: gs.round_float(x, "fp8"), "unknown format 'fp8'", "'e4m3', 'e5m2'"),
    "dtype as format": (lambda x: gs.round_float(x, torch.float16), "unknown format torch.f", "'float16'"),
    "no levels": (lambda x: gs.nearest(x, []), "no levels", "1 to 256 finite numbers"),
    "too many levels": (lambda x: gs.nearest(x, range(10**12)), "more than 256 levels", "1 to 256"),
    "infinite level": (lambda x: gs.nearest(x, [0, math.inf]), "level inf, which is not finite", "finite"),
    "NaN level": (lambda x: gs.nearest(x, np.array([0, math.nan])), "level nan", "finite"),
    "a count as levels": (lambda x: gs.nearest(x, 16), "`int` as its levels", "a list"),
    "tensor as levels": (lambda x: gs.nearest(x, TENSOR), "`Tensor` as a level", "NumPy vector"),
    "traced level": (lambda x: gs.nearest(x, [0, x]), "not known until the op runs", "x / scale"),
    "dict": (lambda x: {2.0: 5}.get(x, 7), "in a dict", "gs.where"),
    "set": (lambda x: x in {1.0, 2.0}, "a set", "gs.where"),
    "int in &": (lambda x: (x > 0) & -2, "the int -2", "`not flag`"),
    "int in |": (lambda x: 2 | (x > 0), "the int 2", "`n != 0`"),
    "NumPy int in &": (lambda x: np.int64(-1) & (x > 0), "the int -1", "`not flag`"),
    "inverted bool in where": (lambda x: gs.where(-1, x, 0), "condition of `gs.where`", "`not flag`"),
    "per-element option": (
        lambda x: gs.ops.leaky_relu(x, slope=x),
        "differs per element",
        "positional input",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuse_in_an_op(name):
    function, cause, fix = MISUSES[name]

    @gs.op
    def mine(x):
        return function(x)

    with pytest.raises(
        gs.GradsmithError, match=rf"^`mine` .*{cause}.*\(test_misuse.py, line \d+\).*\n.*{fix}"
    ):
        mine(TENSOR)


def test_the_error_gives_the_very_line():
    @gs.op
    def mine(x):
        y = x + 1
        return y if y else x

    with pytest.raises(gs.GradsmithError, match=rf"line {mine.__wrapped__.__code__.co_firstlineno + 3}\)"):
        mine(ARRAY)


def test_misuse_in_a_rule_is_found_at_the_first_call():
    mine = gs.op(lambda x: x).with_grad(lambda dy, x: dy if x > 0 else 0)
    with pytest.raises(gs.GradsmithError, match=r"^The rule of `<lambda>` uses Python's `if`"):
        mine(ARRAY)


def test_a_branch_on_a_float_option():
    with pytest.raises(gs.GradsmithError, match="A float option is not known until the op runs"):
        gs.op(lambda x, *, gain=1.0: x if gain > 0 else -x)(ARRAY)


def test_a_float_option_as_a_key():
    with pytest.raises(gs.GradsmithError, match=r"in a dict.*\n.*float options are not known"):
        gs.op(lambda x, *, s=2.0: x * {2.0: 5}.get(s, 7))(ARRAY)
    assert gs.op(lambda x, *, s=2: x * {2: 5}.get(s, 7))(1.0) == 5


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
@pytest.mark.parametrize("signed", [False, True, np.True_])
@pytest.mark.parametrize(
    "op",
    [
        gs.op(lambda x, *, signed: gs.where((x < 0) & ~signed, 0, x)),
        gs.op(lambda x, *, signed: gs.where(~signed, 0, x)),
        gs.op(lambda x, *, signed: abs(x) if ~signed else x),
        gs.op(lambda x, *, signed: x * ~signed),
        gs.op(lambda x, *, signed: x).with_grad(lambda dy, x, *, signed: dy * ~signed),
    ],
)
def test_an_inverted_bool_option(op, signed):
    with pytest.raises(gs.GradsmithError, match=r"applies `~` to the bool option.*\nWrite `not signed`"):
        op(ARRAY, signed=signed)


def test_what_may_be_inverted_or_combined():
    @gs.op
    def mine(x, *, signed, bits=1):
        signed = (x > 1) | signed
        return gs.where(~signed & bits & (not bits - 1) | 0, 0, x) + gs.where(bits + 2, ~bits, 0)

    assert mine(np.array([1, 2]), signed=False).tolist() == [-2, 0]
    assert mine(np.array([1, 2]), signed=True).tolist() == [-1, 0]


def test_maths_outside_an_op():
    with pytest.raises(gs.GradsmithError, match=r"(?s)outside an op.*@gs.op"):
        gs.exp(TENSOR)


def test_a_value_that_escaped_from_another_op():
    escaped = []
    gs.op(lambda x: escaped.append(x) or x)(ARRAY)
    with pytest.raises(gs.GradsmithError, match="belongs to another op"):
        gs.op(lambda x: x + escaped[0])(ARRAY)


def test_the_users_own_exception_passes_unchanged():
    with pytest.raises(ValueError, match="invalid literal"):
        gs.op(lambda x: x + int("one"))(ARRAY)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, y, *, gain: x,
        lambda dy, x, y: dy,
        lambda dy, x, y, gain: dy,
        lambda dy, y, x, *, gain: dy,
        lambda x, y, dy, *, gain: dy,
        lambda dy, out, x, y, *, gain: dy,
        lambda dy, x, y, *, gain, more: dy,
    ],
)
def test_a_rule_with_the_wrong_signature(rule):
    mine = gs.op(lambda x, y, *, gain=1.0: x * y)
    with pytest.raises(gs.GradsmithError, match=r"(?s)wrong signature.*`def rule\(dy, x, y, \*, gain\)`"):
        mine.grad(rule)
    assert mine(2.0, 3.0) == 6


@pytest.mark.parametrize(("rule", "count"), [(lambda dy, x, y: dy, 1), (lambda dy, x, y: (dy, dy, None), 3)])
def test_a_rule_with_the_wrong_number_of_gradients(rule, count):
    with pytest.raises(gs.GradsmithError, match=rf"(?s)returns {count} gradient\(s\) for 2 input.*\(x, y\)"):
        gs.op(lambda x, y: x * y).with_grad(rule)(ARRAY, ARRAY)


def test_a_second_grad():
    mine = gs.op(lambda x: x)
    mine.grad(lambda dy, x: 2 * dy)
    with pytest.raises(gs.GradsmithError, match=r"(?s)already has a rule.*run the cell.*with_grad"):
        mine.grad(lambda dy, x: 3 * dy)
    assert mine.vjp(1.0, 5.0) == (2,)


@pytest.mark.parametrize("nested", [False, True])
def test_grad_after_first_use(nested):
    mine = gs.op(lambda x: x)
    (gs.op(lambda x: mine(x)) if nested else mine)(ARRAY)
    with pytest.raises(gs.GradsmithError, match=r"(?s)already been used.*run the cell.*with_grad"):
        mine.grad(lambda dy, x: dy)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((TENSOR,), {"clipp": 1.0}, "unknown option `clipp`.\nDid you mean `clip`"),
        ((TENSOR, 1.0), {}, r"takes 1 positional input\(s\), and got 2.\n.*options by name"),
        ((TENSOR,), {"x": TENSOR}, "both by position and by name"),
        ((), {}, "is missing `x`"),
        ((TENSOR,), {"clip": [1.0]}, "must be a scalar, and is a `list`"),
        ((TENSOR,), {"clip": TENSOR}, r"must be a scalar, and is a tensor of shape \(3,\)"),
        ((TENSOR,), {"clip": torch.tensor(1.0, requires_grad=True)}, "requires grad.*\n.*positional input"),
        (("text",), {}, "is a `str`"),
        ((None,), {}, "is a `NoneType`"),
        ((1j,), {}, "is a `complex`"),
        ((ARRAY * 1j,), {}, "dtype complex128.*\nConvert"),
        ((TENSOR * 1j,), {}, "dtype complex64.*\nConvert"),
        ((TENSOR.to_sparse(),), {}, "sparse.*\n.*to_dense"),
        ((np.ma.masked_array(ARRAY),), {}, "masked array.*\n.*filled"),
    ],
)
def test_a_bad_call(args, kwargs, message):
    with pytest.raises(gs.GradsmithError, match=message) as raised:
        gs.ops.sign_ste(*args, **kwargs)
    assert "`sign_ste`" in str(raised.value)


@pytest.mark.parametrize("inputs", [(TENSOR, ARRAY), (ARRAY, TENSOR)])
def test_mixed_frameworks(inputs):
    with pytest.raises(gs.GradsmithError, match=r"`weight` of `prelu`.*mixed frameworks.*\nConvert"):
        gs.ops.prelu(*inputs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *xs: 1, r"takes `\*xs`"),
        (lambda x, **more: 1, r"takes `\*\*more`"),
        (lambda: 1, "has no input"),
    ],
)
def test_a_function_that_cannot_be_an_op(function, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.op(function)
    with pytest.raises(gs.GradsmithError, match="needs a Python function"):
        gs.op(3)


def chain(length):
    def long(x):
        for _ in range(length):
            x = x + 1
        return x

    return gs.op(long)


def test_an_endless_op_stops_at_the_size_limit():
    with pytest.raises(gs.GradsmithError, match=rf"`long` has more than {SIZE_LIMIT} operations.*\nSplit"):
        chain(10**12)(TENSOR)


def test_nesting_that_doubles_stops_at_the_size_limit():
    op = chain(1)
    for _ in range(60):
        op = gs.op((lambda inner: lambda x: inner(inner(x)))(op))
    with pytest.raises(gs.GradsmithError, match=f"more than {SIZE_LIMIT} operations"):
        op(TENSOR)


def test_an_op_at_the_size_limit_runs():
    x = torch.zeros(3, requires_grad=True)
    y = chain(SIZE_LIMIT)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([SIZE_LIMIT] * 3, [1] * 3)


def test_an_op_that_calls_itself():
    @gs.op
    def mine(x):
        return mine(x)

    with pytest.raises(gs.GradsmithError, match="`mine` calls itself"):
        mine(TENSOR)
