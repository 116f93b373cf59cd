import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import gradsmith as gs
from tests.tools.watch.models import assert_describes, notes, only, problems

# The first op under NumPy 2 needs what gradsmith's MindSpore folder sets up.
Layer = gs.mindspore.Layer
X = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)


class Net(nn.Cell):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def construct(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Triple(nn.Cell):
    def construct(self, x):
        return x * 2

    def bprop(self, x, out, dout):
        return (dout * 3,)


def mlp(*middle):
    ms.set_seed(0)
    return nn.SequentialCell(nn.Dense(6, 6), *(middle or [nn.ReLU()]), nn.Dense(6, 2))


def train(model, x=X, position=0):
    return ms.value_and_grad(lambda x: model(x).sum(), position, model.trainable_params() or None)(
        ms.Tensor(x)
    )


def watched(model, x=X, **options):
    with gs.watch(model, **options) as run:
        train(model, x)
    return run


def test_figures_are_right_and_nothing_changes():
    model = mlp()
    loss, (dx, grads) = train(model)
    with gs.watch(model) as run:
        again, (dx_again, grads_again) = train(model)
    for plain, seen in zip((loss, dx, *grads), (again, dx_again, *grads_again), strict=True):
        np.testing.assert_array_equal(plain.asnumpy(), seen.asnumpy())
    hidden = model[0](ms.Tensor(X)).asnumpy()
    dy = np.ones((5, 2), np.float32) @ model[2].weight.asnumpy()
    relu = only(run, "1")
    assert_describes(relu.inputs["0"], hidden)
    assert_describes(relu.output_grads["0"], dy)
    assert_describes(relu.input_grads["0"], dy * (hidden > 0))
    assert_describes(only(run, "").input_grads["0"], dx.asnumpy())
    assert_describes(run.parameters["0.weight"].grad, grads[0].asnumpy())
    assert relu.blocked == pytest.approx((hidden <= 0).mean())
    assert only(run, "0").saved_bytes == X.nbytes
    assert len({event.hook for event in run.events}) == 7
    assert run.findings == []
    assert not any(
        cell._forward_pre_hook or "_run_construct" in vars(cell) for _, cell in model.cells_and_names()
    )
    assert not any(parameter.hooks() for parameter in model.trainable_params())


@pytest.mark.parametrize(("branch", "slope"), [(Triple, 3.0), (lambda: Net(lambda self, x: x), 1.0)])
def test_a_share_beside_a_residual_path_also_through_bprop(branch, slope):
    run = watched(Net(lambda self, x: x * 10 + self.branch(x=x), branch=branch()), np.ones(2, np.float32))
    assert_describes(only(run, "branch").output_grads["0"], [1.0, 1.0])
    assert_describes(only(run, "branch").input_grads["x"], [slope] * 2)


def test_time_steps_stay_apart():
    model = Net(lambda self, x: self.cell(x) + self.cell(x) * 2, cell=Triple())
    assert [call.input_grads["0"].mean for call in watched(model).calls] == [9, 3, 6]


def test_a_parameter_as_an_argument_is_told_from_its_namesake():
    scale = Net(lambda self, x: x * self.weight, weight=ms.Parameter(np.full(2, 3, np.float32), "weight"))
    weight = ms.Parameter(np.ones(2, np.float32), "weight")
    run = watched(Net(lambda self, x: self.scale(self.weight), scale=scale, weight=weight))
    assert_describes(only(run, "scale").input_grads["0"], [3.0, 3.0])


def test_a_window_blocks_three_quarters():
    run = watched(Layer(gs.ops.sign_ste, clip=0.5), np.array([-2, -1, 0, 3], np.float32))
    assert run.calls[0].blocked == 0.75


def test_asking_only_for_the_weights_gradients_is_healthy():
    model = mlp()
    with gs.watch(model, every=2) as run:
        for _ in range(4):
            train(model, X.copy(), position=None)
    assert (len(run.calls), run.findings) == (8, [])


def test_findings():
    assert problems(watched(mlp(Net(lambda self, x: ops.sqrt(x))))) == [("nonfinite-value", "1")]
    assert problems(watched(mlp(Net(lambda self, x: ops.sqrt(x * 0))))) == [("nonfinite-grad", "1")]
    assert problems(watched(mlp(Net(lambda self, x: ops.relu(x - 99))))) == [("blocked-grad", "1")]
    model = Net(lambda self, x: self.used(x), used=nn.Dense(6, 1), idle=nn.Dense(1, 1, has_bias=False))
    assert problems(watched(model)) == [("no-grad", "idle.weight")]


def test_stop_and_a_scaler():
    with pytest.raises(gs.GradsmithError, match="Stopped at `1`") as caught:
        watched(mlp(Net(lambda self, x: x * math.nan)), stop=True)
    assert caught.value.inputs["0"].shape == (5, 6)
    # LayerNorm's gradient would fail if MindSpore were left inside the `ms.grad` that raised.
    run = watched(mlp(nn.LayerNorm((6,))), scaler=ms.amp.StaticLossScaler(4))
    assert run.parameters["2.bias"].grad.mean == 5 / 4


def test_recomputation_adds_no_calls():
    model = mlp(nn.SequentialCell(nn.Dense(6, 6), nn.Tanh()))
    expected = only(watched(model), "1.1").input_grads
    model[1].recompute()
    run = watched(model)
    assert (only(run, "1.1").input_grads, run.findings) == (expected, [])


def test_the_users_saved_tensor_hooks_still_run():
    model, packed = mlp(), []
    with ms.saved_tensors_hooks(lambda tensor: packed.append(1) or tensor, lambda kept: kept):
        train(model)
        plain = len(packed)
        run = watched(model)
    assert len(packed) == 2 * plain > 0
    assert {call.saved_bytes for call in run.calls} == {None}


class Compiled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(6, 6)

    @ms.jit
    def construct(self, x):
        return self.dense(x)


def test_compiled_code_works_or_gets_a_clear_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = watched(mlp(Compiled()))
    assert (problems(run), notes(run)) == ([], [("compiled", "1")])
    assert run.parameters["1.dense.weight"].grad.norm > 0
    model = nn.Dense(6, 1)

    @ms.jit
    def forward(x):
        return model(x)

    with gs.watch(model) as run:
        forward(ms.Tensor(X))
    assert problems(run) == [("unseen", "(model)")]
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        with pytest.raises(gs.GradsmithError, match="PYNATIVE_MODE"):
            gs.watch(model)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
