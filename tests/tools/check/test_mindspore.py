import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

import gradsmith as gs
from gradsmith.frameworks.mindspore.tools.models import executor
from tests.tools.check import sound


class LowerBound(nn.Cell):
    def construct(self, x, bound):
        return ops.maximum(x, bound)

    def bprop(self, x, bound, out, dout):
        return dout * ops.logical_or(x >= bound, dout < 0).astype(x.dtype), ops.zeros_like(bound)


class ReadsOut(LowerBound):
    def bprop(self, x, bound, out, dout):
        return out * ops.logical_or(x >= bound, out < 0).astype(x.dtype), ops.zeros_like(bound)


class Bounded(nn.Cell):
    def __init__(self):
        super().__init__()
        self.bound = Parameter(Tensor([0.11], ms.float32), requires_grad=False)
        self.rule = LowerBound()

    def construct(self, x):
        return self.rule(x, self.bound)


class SkipsItsRule(Bounded):
    def construct(self, x):
        return self.rule.construct(x, self.bound)


class OwnsAParameter(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(Tensor([2.0], ms.float32))

    def construct(self, x):
        return x * self.weight

    def bprop(self, x, out, dout):
        return (dout * self.weight,)


class Overwrites(nn.Cell):
    def construct(self, x):
        return ops.sign(x)

    def bprop(self, x, out, dout):
        dout[x.abs() > 1] = 0
        return (dout,)


class Product(nn.Cell):
    def construct(self, x, y):
        return x * y

    def bprop(self, x, y, out, dout):
        return dout * y, dout * x


class TooFew(Product):
    def bprop(self, x, y, out, dout):
        return (dout * y,)


class Swapped(Product):
    def bprop(self, x, y, out, dout):
        return dout * x, dout * y


class KeepsItsMask(nn.Cell):
    def construct(self, x):
        self.mask = (x > 0).astype(x.dtype)
        return x * self.mask

    def bprop(self, x, out, dout):
        return (dout * self.mask,)


class Static(nn.Cell):
    @staticmethod
    def construct(x):
        return ops.round(x)

    @staticmethod
    def bprop(x, out, dout):
        return (dout,)


class CallsTheStaticMethod(nn.Cell):
    def construct(self, x):
        return Static.construct(x) + x


class MakesAParameter(nn.Cell):
    def construct(self, x):
        self.scale = Parameter(Tensor([2.0]), name="scale")
        return x * self.scale


def faults(report):
    return {finding.code for finding in report.findings if finding.severity != "note"}


@pytest.mark.parametrize(
    ("cell", "code", "line"),
    [
        (ReadsOut, "ignores-grad", "return out *"),
        (SkipsItsRule, "bypassed-rule", "self.rule.construct(x, self.bound)"),
        (OwnsAParameter, "bypassed-rule", "return (dout * self.weight,)"),
        (CallsTheStaticMethod, "bypassed-rule", "Static.construct(x)"),
        (KeepsItsMask, "shared-state", "return (dout * self.mask,)"),
        (MakesAParameter, "late-parameter", "self.scale = Parameter("),
        (Overwrites, "mutates-grad", "dout[x.abs() > 1] = 0"),
        (TooFew, "grad-count", "return (dout * y,)"),
        (Product, "unreduced-grad", "return dout * y, dout * x"),
        (Swapped, "wrong-grad", "return dout * x, dout * y"),
    ],
)
def test_a_fault_is_named_with_its_line(cell, code, line):
    (finding, *_) = gs.check(cell(), ignore=["wrong-second-order"]).findings
    assert finding.code == code
    assert line in finding.message


def test_the_corrected_forms_are_clean():
    x, bound = Tensor([1.0, 2.0, 3.0]), Tensor([1.5])
    assert not faults(gs.check(LowerBound(), x, bound))
    assert not faults(gs.check(Bounded, against=sound.Bounded()))


def test_noise_that_no_seed_controls_is_no_error():
    report = gs.check(nn.Dropout(p=0.5).set_train())
    assert (faults(report), "no gradient was judged" in str(report)) == (set(), True)


def test_a_static_rule_that_is_called_properly_is_clean():
    assert not faults(gs.check(Static()))


def test_the_corrected_forms_equal_the_torch_one():
    x, bound = Tensor([1.0, 2.0, 3.0]), Tensor([0.0, 1.0, 5.0])
    assert not faults(gs.check(LowerBound(), x, bound, against=sound.LowerBound))
    assert not faults(gs.check(sound.Bounded(), against=Bounded))


def test_a_skipped_rule_differs_from_the_torch_one():
    assert faults(gs.check(sound.Bounded(), against=SkipsItsRule())) == {"grad-mismatch"}


def test_a_model_its_mode_and_the_generator_are_left_alone():
    model = nn.SequentialCell(nn.Dense(4, 3), nn.BatchNorm1d(3)).set_train()
    before = {name: (one, one.asnumpy().copy()) for name, one in model.parameters_and_names()}
    generator = ms.get_rng_state().asnumpy().copy()
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        assert not faults(gs.check(model, np.random.default_rng(0).normal(size=(5, 4)).astype("float32")))
        assert ms.get_context("mode") == ms.GRAPH_MODE
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert np.array_equal(ms.get_rng_state().asnumpy(), generator)
    for name, parameter in model.parameters_and_names():
        assert parameter is before[name][0]
        assert np.array_equal(parameter.asnumpy(), before[name][1])


def test_a_kernel_that_raises_stops_the_subject_there():
    reached = []

    def out_of_range(x):
        picked = ops.gather(x, Tensor([0, 7]), 0)
        reached.append(True)
        return picked + x

    assert faults(gs.check(out_of_range, Tensor([1.0, 2.0]))) == {"crash"}
    assert not reached
    assert not ms.get_context("pynative_synchronize")
    was_left_off = executor.disable_frontend_and_bprop_pipeline()
    executor.enable_frontend_and_bprop_pipeline()
    assert not was_left_off


def test_a_subject_that_raises_leaves_mindspore_working():
    assert not gs.check(lambda x: x.no_such_method(), Tensor([1.0, 2.0])).ok
    gradient = ms.grad(lambda x: nn.LayerNorm((2,))(x).sum())(Tensor([[1.0, 2.0]]))
    np.testing.assert_allclose(gradient.asnumpy(), 0, atol=1e-5)
