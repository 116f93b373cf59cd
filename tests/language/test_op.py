"""Ops as Python objects: options, rules, copies and pickles."""

import copy
import inspect
import pickle
import re
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.errors import how_to_install
from tests.processes import run_python


def counted(function):
    """The function as an op, and a list that grows each time it is traced."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(kwargs)
        return function(*args, **kwargs)

    traced.__signature__ = inspect.signature(function)
    return gs.op(traced), traces


def by_annotation(x, *, gain: float = 1):
    return x * gain


def by_optional_annotation(x, *, gain: "float | None" = None):
    return x * gain


@pytest.mark.parametrize("function", [by_annotation, by_optional_annotation, lambda x, *, gain=1.0: x * gain])
def test_a_float_option_is_traced_once_even_when_given_ints(function):
    op, traces = counted(function)
    assert [op(2.0, gain=gain) for gain in (1, 2.5, 3, np.float32(4), np.array(5))] == [2, 5, 6, 8, 10]
    assert len(traces) == 1


def test_an_option_with_no_hint_goes_by_its_value():
    op, traces = counted(lambda x, *, gain: x * gain)
    assert [op(2.0, gain=gain) for gain in (1.5, 2.5, 3, 4, 3)] == [3, 5, 6, 8, 6]
    assert len(traces) == 3


def test_fixed_options_work_with_if_and_stay_apart():
    op = gs.op(lambda x, *, mode=None: x + [None, True, 1, "a"].index(mode) + 10 * (mode is True))
    assert [op(0.0, mode=mode) for mode in (None, True, 1, "a")] == [0, 11, 1, 3]


def test_an_annotation_that_only_mentions_float_is_not_one():
    def cast(x, *, kind: "Literal['float', 'int']" = "float", bits: int = 2):  # noqa: F821
        return sum(x for _ in range(bits)) if kind == "float" else gs.floor(x)

    assert gs.op(cast)(1.5) == 3


@pytest.mark.skipif(sys.version_info < (3, 14), reason="an earlier Python evaluates annotations at once")
def test_annotations_may_name_what_only_a_type_checker_imports():
    Gain = float

    def scale(x: Absent, *, gain: Gain = 1, shift: Absent | float = 0, bits: Absent = 1) -> Absent:  # noqa: F821
        return sum(x for _ in range(bits)) * gain + shift

    op = gs.op(scale)

    @op.grad
    def _(dy: Absent, x: Absent, *, gain, shift, bits) -> Absent:  # noqa: F821
        return dy * gain

    assert (op(2.0, gain=3, shift=1, bits=2), op.vjp(1.0, 2.0, gain=3)) == (13, (3,))
    assert "gain: float = 1, shift: float = 0, bits: Literal[1] = 1" in gs.emit(op, "gradsmith")
    assert gs.check(op, np.ones(3)).ok


def test_a_float_option_works_in_arithmetic_and_as_a_nested_option():
    op = gs.op(lambda x, *, k=1.0: gs.ops.leaky_relu(x, slope=2**-k) + gs.sqrt(k) - k // 3)
    assert op(-32.0, k=4) == -2 + 2 - 1
    assert op.vjp(1.0, -32.0, k=4) == (1 / 16,)


def test_an_input_may_have_a_default():
    assert gs.ops.ternary_ste(np.array([-0.06, 0.04, 0.06])).tolist() == [-1, 0, 1]


def test_numpy_scalars_work_inside_an_op():
    assert gs.op(lambda x: np.sqrt(4) * x + (np.float32(1) < x))(3.0) == 7


def test_with_grad_leaves_the_original_alone():
    other = gs.ops.sign_ste.with_grad(lambda dy, x, *, clip: 5 * dy)
    assert (other(2.0), other.vjp(1.0, 2.0), gs.ops.sign_ste.vjp(1.0, 2.0)) == (1, (5,), (0,))


def test_vjp_inside_a_rule_gives_another_ops_gradient():
    soft = gs.op(lambda x: gs.tanh(x))
    hard = gs.op(lambda x: gs.sign(x)).with_grad(lambda dy, x: soft.vjp(dy, x))
    assert hard.vjp(2.0, 0.5) == pytest.approx((2 / np.cosh(0.5) ** 2,))


def test_an_op_keeps_its_name_signature_and_docstring():
    op = gs.ops.sign_ste
    assert (op.__name__, repr(op)) == ("sign_ste", "<gradsmith op sign_ste(x, *, clip)>")
    assert list(inspect.signature(op).parameters) == ["x", "clip"]
    assert "straight-through" in inspect.getdoc(op)


def test_the_result_never_shares_memory_with_an_input():
    x = np.ones(3)
    identity = gs.op(lambda x: x)
    assert not np.shares_memory(identity(x), x)
    assert not np.shares_memory(identity.vjp(x, x)[0], x)


@gs.op
def top_level(x):
    return x


steep = top_level.with_grad(lambda dy, x: 2 * dy)


@pytest.mark.parametrize("op", [gs.ops.sign_ste, top_level, steep])
def test_ops_pickle_and_copy_as_themselves(op):
    assert pickle.loads(pickle.dumps(op)) is op
    assert copy.deepcopy(op) is op


def test_the_catalogue_pickles_by_its_public_name():
    assert pickle.dumps(gs.ops.sign_ste, 0).startswith(b"cgradsmith.ops\nsign_ste\n")


def test_a_local_op_cannot_be_pickled():
    with pytest.raises(gs.GradsmithError, match=r"cannot be pickled.*\n.*top level"):
        pickle.dumps(gs.op(lambda x: x))


def test_dir_lists_the_public_names_that_can_be_read():
    public = {name for name in dir(gs) if not name.startswith("_")}
    installed = {name for name in ("keras", "mindspore", "mxnet", "torch") if find_spec(name)}
    assert public == {*gs.__all__, *installed}


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("relu", "`gs.maximum(x, 0)`"),
        ("abs", "`abs(x)`"),
        ("pow", "`x ** y`"),
        ("mish", "`gs.ops.mish`"),
        ("Layer", "`gs.torch.Layer`"),
        ("jax", "tensors as they are"),
        ("sigmod", "`gs.sigmoid`"),
        ("convolve", "`dir(gs)`"),
    ],
)
def test_a_missing_name_says_what_to_write(name, advice):
    with pytest.raises(AttributeError, match=rf"no attribute '{name}'.\n.*{re.escape(advice)}"):
        getattr(gs, name)


def test_config_needs_a_bool():
    with pytest.raises(gs.GradsmithError, match="True or False"), gs.config(kernels="no"):
        pass


def test_the_advice_for_an_extra_says_where_it_exists():
    assert "`gpu`, which exists only for Linux" in how_to_install("gpu")
    assert "only for Python 3.11 or later" in how_to_install("jax")
    assert "only" not in how_to_install("torch")


def test_with_no_framework_ops_run_on_numpy_and_a_missing_extra_is_named():
    printed = run_python(
        """
        import sys
        import gradsmith as gs
        import numpy as np

        print(gs.op(lambda x: 2 * x)(np.ones(2)))
        heavy = {"torch", "jax", "mindspore", "tensorflow", "llvmlite", "rich", "jinja2", "matplotlib"}
        print(heavy & set(sys.modules))
        for name in ("torch", "mindspore", "mxnet", "keras"):
            sys.modules[name] = None
            try:
                getattr(gs, name)
            except gs.GradsmithError as error:
                print(f"[{name}]" in str(error))
        """
    )
    assert printed.splitlines() == ["[2. 2.]", "set()", "True", "True", "True", "True"]
