"""What `gs.emit` writes and refuses, whatever the framework."""

import ast
import builtins
import inspect
import math
import re
from typing import Literal

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.adapters.emitting.library import excerpt, globals_in, names_in
from gradsmith.tools.emit import TARGETS
from tests.conformance.backend import assert_equal, assert_same, f32
from tests.processes import run_python
from tests.tools.emit.emitted import emitted

FRAMEWORKS = ("torch", "mindspore", "mxnet", "jax", "tensorflow")
IN_PROCESS = {"torch": torch.tensor, "gradsmith": f32}


def named(name, function):
    function.__name__ = name
    return gs.op(function)


def top_level_names(tree):
    imports = (node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    return [
        *(alias.asname or alias.name for node in imports for alias in node.names),
        *(node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)),
        *(node.targets[0].id for node in tree.body if isinstance(getattr(node, "targets", [0])[0], ast.Name)),
    ]


def test_emitting_imports_no_framework():
    code = f"""
        import sys
        sys.modules.update(dict.fromkeys({FRAMEWORKS}))
        import gradsmith as gs
        print(*("def rrelu(" in gs.emit(gs.ops.rrelu, target) for target in {FRAMEWORKS}))
        """
    assert run_python(code).split() == ["True"] * len(FRAMEWORKS)


def test_the_targets_are_found_in_their_order():
    assert list(TARGETS) == ["torch", "triton", "mindspore", "mxnet", "jax", "tensorflow", "gradsmith"]


@pytest.mark.parametrize("target", [*FRAMEWORKS, "triton"])
def test_every_helper_can_be_copied_and_needs_nothing_of_ours(target):
    modules = TARGETS[target].helpers
    imports, helpers = excerpt(modules, names_in(modules[0]))
    text = "\n".join([imports, *helpers])
    assert globals_in(text) - set(top_level_names(ast.parse(text))) - set(dir(builtins)) == set()
    assert not re.search(r"(from|import) gradsmith", text)


def test_a_helper_cannot_use_the_runtime():
    with pytest.raises(ImportError, match=r"cannot use `gradsmith\.runtime\."):
        excerpt(["gradsmith.cli.port"], ["Op"])


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("name", ["rrelu", "gaussian_likelihood"])
def test_a_module_defines_all_that_it_reads_and_no_more(name, target):
    text = gs.emit(getattr(gs.ops, name), target)
    tree = ast.parse(text)
    defined, read = set(top_level_names(tree)), globals_in(text)
    assert read - defined - set(dir(builtins)) == set()
    assert defined - read <= {name, name.title().replace("_", "")}
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not any("gradsmith" in line for line in imports)
    assert text == gs.emit(getattr(gs.ops, name), target)


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("name", ["number", "float", "np", "tanh", "exp"])
def test_an_op_may_have_the_name_of_a_helper(name, target):
    tree = ast.parse(gs.emit(named(name, lambda x: gs.where(gs.isfinite(x), gs.tanh(x), 0)), target))
    assert top_level_names(tree).count(name) == 1
    private = [node for node in tree.body if getattr(node, "name", "").lower() != name]
    assert name not in globals_in("\n".join(map(ast.unparse, private)))


@pytest.mark.parametrize("target", ["torch", "triton", "mindspore", "mxnet", "jax", "tensorflow"])
def test_the_formulas_come_first_and_every_helper_is_used(target):
    source = gs.emit(gs.ops.rbf, target)
    defined = re.findall(r"(?m)^(?:def|class) (\w+)", source)
    assert defined[0].startswith("_rbf_forward")
    assert [name for name in defined if len(re.findall(rf"\b{name}\b", source)) == 1] == []
    assert "Option `" not in source
    assert len(source) < len(gs.emit(gs.op(lambda x, y: gs.ops.rbf(x) * y), target))


@pytest.mark.parametrize("target", IN_PROCESS)
@pytest.mark.parametrize(
    "name", ["number", "float", "zip", "partial", "t", "value", "Tensor", "_", "__", "__f"]
)
def test_names_hide_nothing(name, target):
    def function(number, t, dy=2, *, run=0.5, shapes=1.0):
        return gs.where(gs.isfinite(number), number * t * (number * t) + dy * run * shapes, -math.inf)

    y = getattr(emitted(named(name, function), target), name)(IN_PROCESS[target]([3.0, math.nan]), t=2)
    assert y.tolist() == [37, -math.inf]


@pytest.mark.parametrize("target", IN_PROCESS)
def test_text_stays_text(target):
    def function(x, *, mode='"\n\\'):
        return x

    function.__doc__ = doc = 'Ballé """ \\n \\N{x} \0 \r \ud800\nraise SystemExit """"'
    op = named("a b\nraise SystemExit", function)
    gs.emit(op, target).encode()
    copy = emitted(op, target).a_b_raise_SystemExit
    assert inspect.getdoc(copy).rstrip() == doc
    assert inspect.signature(copy).parameters["mode"].default == '"\n\\'


@gs.op
def options(x, *, flip: bool, power: Literal[1, 2] = 1, steps=3, floor: float | None = None):
    if flip and power == 2:
        raise ValueError("not together")
    y = (-x if flip else x) ** power * steps
    return y if floor is None else gs.maximum(y, floor)


@pytest.mark.parametrize("target", IN_PROCESS)
def test_a_fixed_option_takes_effect_or_raises(target):
    function, x = emitted(options, target).options, IN_PROCESS[target]([2.0])
    assert function(x, flip=False).tolist() == [6]
    assert function(x, flip=True).tolist() == [-6]
    assert function(x, flip=False, power=2).tolist() == [12]
    assert function(x, flip=True, floor=1).tolist() == [1]
    for refused in ({"flip": "yes"}, {"flip": False, "steps": 4}, {"flip": True, "power": 2}):
        with pytest.raises(ValueError, match="holds `options` only for"):
            function(x, **refused)


@gs.scan(axis=1)
def neuron(x, decay=0.5, v=gs.State(0.25), *, reset: Literal["zero", "none"] = "zero"):
    h = decay * v + x
    spike = gs.ops.spike_atan(h - 1)
    return spike, h * (1 - spike) if reset == "zero" else h


@gs.scan
def total(x, h=gs.State(1.0)):
    return h + x, h + x


@total.grad
def _(dy, x, h):
    return 3 * dy[0] + dy[1], dy[0] + dy[1] / 2


def stepped(x, v=gs.State(0.0), *, n: int):
    return x, v + n


def many(x, *, a: bool, b: bool, c: bool, d: bool, e: bool, f: bool, g: bool):
    return x


@pytest.mark.parametrize(
    ("op", "target", "message"),
    [
        (
            gs.ops.qrelu,
            "jax",
            r"`bits`, which is fixed.*\n.*`def my_qrelu\(x\): return qrelu\(x, bits=...\)`",
        ),
        (named("f", lambda x, *, n: sum(x for _ in range(n))), "jax", "with a float as `n`"),
        (
            gs.scan(stepped),
            "gradsmith",
            r"`@gs.scan` on `def my_stepped\(x, v=gs.State\(0.0\)\).*stepped.step\(",
        ),
        *(
            (neuron, target, "scan `neuron` cannot be.*\nEmit `neuron.step`")
            for target in (*FRAMEWORKS, "triton")
        ),
        (named("f", lambda x: (gs.ops.clip_grad(x, limit=1.0),) * 7), "torch", "more than 6 results"),
        (gs.op(many), "torch", "more than 64 combinations"),
        (named("f", lambda x, y=np.ones(2): x), "torch", "the default of `y` is a `ndarray`"),  # noqa: B008
        (named("f", lambda self: self), "torch", "uses the name `self`"),
        (named("f", lambda key: key * gs.uniform()), "jax", "uses the name `key`"),
        (named("abs", lambda x: abs(x)), "gradsmith", "uses the name `abs`"),
        (gs.ops.rbf, "caffe", "no target 'caffe'.\nChoose one of torch, triton, mindspore"),
        (gs.ops.rbf, ["torch"], "no target"),
        (len, "torch", "needs a gradsmith op"),
        (dict, "torch", "with `gs.lift`"),
    ],
)
def test_refusals_name_the_cause(op, target, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.emit(op, target)


@pytest.mark.parametrize("target", IN_PROCESS)
def test_of_very_many_combinations_the_defaults_are_held(target):
    step, x = emitted(gs.ops.lif.step, target).lif, IN_PROCESS[target]([0.5, 2.0])
    assert [one.tolist() for one in step(x, v=0.5)] == [[0, 1], [0.75, 0]]
    with pytest.raises(ValueError, match="holds `lif` only for reset='zero'"):
        step(x, reset="none")


@pytest.mark.parametrize("name", ["lif", "synaptic_lif", "adaptive_lif", "linear_recurrence"])
def test_the_catalogues_scans_are_written_out(name):
    scan, x = getattr(gs.ops, name), np.random.default_rng(0).uniform(0, 1, (9, 3))
    copy = getattr(emitted(scan, "gradsmith"), name)
    for actual, expected in zip(*((one(x, x), *one.vjp(x, x, x)[:2]) for one in (copy, scan)), strict=True):
        assert_same(actual, expected)


def test_a_loop_over_an_emitted_step_is_the_scan():
    x = torch.randn(3, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    step, v, spikes = emitted(neuron.step, "torch").neuron, 0.25, []
    for column in x.unbind(1):
        spike, v = step(column, v=v)
        spikes.append(spike)
    found = [(y, *torch.autograd.grad(y.sum(), x)) for y in (torch.stack(spikes, 1), neuron(x))]
    torch.testing.assert_close(*found)


class TestDefinition:
    def test_it_is_short(self):
        lines = gs.emit(gs.ops.lower_bound, "gradsmith").splitlines()
        assert lines[-3:] == [
            "@lower_bound.grad",
            "def _(dy, x, bound):",
            "    return gs.where((x >= bound) | (dy < 0.0), dy, 0.0), None",
        ]
        assert len(lines) < 18

    def test_emitting_it_again_changes_nothing(self):
        for op in (gs.ops.rrelu, gs.ops.gaussian_likelihood, gs.ops.sign_ste, options, neuron, total):
            assert gs.emit(getattr(emitted(op, "gradsmith"), op.__name__), "gradsmith") == gs.emit(
                op, "gradsmith"
            )

    @pytest.mark.parametrize(
        ("scan", "options"), [(neuron, {}), (neuron, {"reset": "none"}), (total, {"axis": -1})]
    )
    def test_a_scan_keeps_its_axis_its_states_and_its_rule(self, scan, options):
        x, results = np.random.default_rng(0).normal(0.5, 1, (3, 9)), []
        for one in (scan, getattr(emitted(scan, "gradsmith"), scan.__name__)):
            results.append([*one(x, return_state=True, **options), one.vjp(x, x, **options)[0]])
        for expected, actual in zip(*results, strict=True):
            assert_same(actual, expected)

    def test_a_rule_that_calls_its_op_keeps_its_second_derivative(self):
        @gs.op
        def steps(x):
            return gs.floor(x)

        steps.grad(lambda dy, x: dy * steps(x))
        copy = emitted(steps, "gradsmith").steps
        assert torch.func.grad(torch.func.grad(copy))(torch.tensor(2.5)) == 2

    def test_constants_are_computed_in_the_ops_dtype(self):
        @gs.op
        def quotient(a, b):
            return (a + 1 - a) / b

        copy = emitted(named("f", lambda x: x * quotient(2.0**24, 3) + 1 / quotient(0, 0)), "gradsmith").f
        assert_same(copy(f32([3])), f32([0]))
        assert_equal(copy(np.array([3.0])), [1])

    def test_a_lifted_remainder_keeps_the_dividends_sign(self):
        def remainder(a, b):
            return torch.fmod(a, b)

        copy = emitted(gs.lift(remainder), "gradsmith").remainder
        a, b = f32([-5, 5, -4, 7]), f32([3, -3, 2, math.inf])
        assert_same(copy(a, b), np.fmod(a, b))
        assert_equal(copy.vjp(1, a, b)[1], [1, 1, 2, 0])
