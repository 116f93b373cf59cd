"""`torch.func`, eager and compiled."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

import gradsmith as gs
from tests.frameworks.torch.cases import (
    CHANNEL,
    LINEAR,
    MASK,
    NONLINEAR,
    RANDOM,
    SMOOTH,
    Together,
    data,
    each,
    round_ste,
    upstream,
    wave,
    weight_gradient,
)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    if request.param == "eager":
        return lambda function, *args: function(*args)
    torch.compiler.reset()
    return lambda function, *args: torch.compile(function, fullgraph=True, backend="aot_eager")(*args)


def weighted(model, dy):
    """A loss whose gradient at the model's result is `dy`, and that result."""

    def loss(x):
        y = model(x)
        return (y * dy).sum(), y

    return loss


def twice(model):
    return lambda x: (model(x),) * 2


def diagonal(matrix, x):
    matrix = matrix.reshape(x.numel(), x.numel())
    assert_close(matrix, matrix.diag().diag())
    return matrix.diag().reshape(x.shape)


def test_grad(run):
    model = Together()
    x = model.data()
    dx, y = run(func.grad(weighted(model, upstream(x)), has_aux=True), x)
    model.check(x, y, upstream(x), dx)


def test_vmap_of_grad(run):
    model = Together()
    x = model.data()
    dy = upstream(x)
    per_sample = func.grad(lambda x, dy: weighted(model, dy)(x), has_aux=True)
    dx, y = run(func.vmap(per_sample, in_dims=1, out_dims=1, randomness="different"), x, dy)
    model.check(x, y, dy, dx)


def test_backward_through_vmap(run):
    model = Together()
    batched = func.vmap(model.forward, in_dims=1, out_dims=1, randomness="different")
    model.check_step(lambda x: run(batched, x))


def test_jacrev(run):
    model = Together()
    x = model.data(1)
    jacobian, y = run(func.jacrev(twice(model), has_aux=True), x)
    model.check(x, y, torch.ones_like(x), diagonal(jacobian, x))


def test_jvp(run):
    model = Together(LINEAR)
    x = model.data()
    y, tangent = run(lambda x, dx: func.jvp(model, (x,), (dx,)), x, upstream(x))
    model.check(x, y, upstream(x), tangent)


def test_hessian(run):
    cases = MASK, SMOOTH, CHANNEL
    model = Together(cases)
    x = model.data(1)
    hessian = diagonal(run(func.hessian(lambda x: model(x).sum()), x), x)
    assert_close(hessian, torch.stack([case.curvature(x[0]) for case in cases]))


def test_hessian_of_a_random_op(run):
    layer, x = RANDOM.layer(), data(1)

    def half_square(x):
        y = layer(x)
        return (y * y).sum() / 2, y

    hessian = func.jacfwd(func.jacrev(half_square, has_aux=True), has_aux=True, randomness="same")
    second, y = run(hessian, x)
    assert_close(diagonal(second, x), RANDOM.gradient(x, y, y / x))


def test_the_rule_survives_where_the_value_is_flat(run):
    def derivatives(x):
        return func.grad(round_ste)(x), func.jvp(round_ste, (x,), (torch.ones_like(x),))[1]

    assert run(derivatives, torch.tensor(0.3)) == (1, 1)


def test_per_sample_gradients_of_sign(run):
    assert run(func.vmap(func.grad(gs.ops.sign_ste)), torch.tensor([0.5, 2])).tolist() == [1, 0]


def test_forward_mode_refuses_a_nonlinear_rule(run):
    with pytest.raises(Exception, match="`lower_bound` has no forward-mode derivative"):
        run(lambda x: func.jvp(lambda x: gs.ops.lower_bound(x, 0.5), (x,), (x,)), data())


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_every_mix_of_modes_follows_the_rule(outer, inner):
    x = torch.tensor([0.3, -1.5])
    assert_close(outer(inner(lambda x: wave(x).sum()))(x), x.cos().diag())
    assert_close(outer(inner(outer(wave)))(x[0]), -x[0].sin())


def test_a_nonlinear_rule_has_a_hessian_in_reverse_mode():
    x, layer = data(1), NONLINEAR.layer()
    second = diagonal(func.jacrev(func.grad(lambda x: (layer(x) * x).sum()))(x), x)
    # The gradient is y + rule(x), and the Jacobian's rows reach y with dy = 1.
    assert_close(second, (x >= 0.5).float() + ((x >= 0.5) | (x < 0)))


def test_per_sample_gradients_of_a_parameter():
    layer, x = CHANNEL.layer(), data()
    dy = upstream(x)

    def loss(parameters, x, dy):
        return (func.functional_call(layer, parameters, x) * dy).sum()

    found = func.vmap(func.grad(loss), (None, 0, 0))(dict(layer.named_parameters()), x, dy)
    assert_close(found["weight"], torch.stack([weight_gradient(x[[i]], dy[[i]]) for i in range(2)]))


def test_an_ensemble_batches_the_parameter_alone():
    layers, x = [CHANNEL.layer(), CHANNEL.layer()], data()
    layers[1].weight.data.neg_()
    parameters, _ = func.stack_module_state(layers)
    y = func.vmap(lambda some: func.functional_call(layers[0], some, x))(parameters)
    assert_close(y, torch.stack([torch.prelu(x, layer.weight) for layer in layers]))


def test_vmap_over_an_option():
    x, slopes = data(), torch.tensor([0.5, 2])
    y = func.vmap(lambda slope: gs.ops.leaky_relu(x, slope=slope))(slopes)
    assert_close(y, torch.stack([torch.prelu(x, slope) for slope in slopes]))


@pytest.mark.parametrize(
    "transform",
    [func.grad, func.jacfwd, lambda f: func.grad(lambda s: func.vmap(f)(s[None]).sum())],
    ids=["grad", "jacfwd", "grad of vmap"],
)
def test_no_transform_differentiates_an_option(transform):
    with pytest.raises(gs.GradsmithError, match=r"`clip` of `sign_ste`.*options get no gradient"):
        transform(lambda clip: gs.ops.sign_ste(data(), clip=clip).sum())(torch.tensor(0.5))


@pytest.mark.parametrize("batched", [True, False], ids=["batched input", "shared input"])
def test_vmap_obeys_its_randomness_argument(batched):
    layer, x = RANDOM.layer(), -torch.ones(2, 8)

    def draws(randomness):
        return func.vmap(lambda row: layer(row if batched else x[0]), randomness=randomness)(x)

    assert torch.equal(*draws("same"))
    assert not torch.equal(*draws("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        draws("error")


def test_a_nested_nonlinear_rule_sees_each_samples_own_sum():
    op = gs.op(lambda w, v: gs.ops.lower_bound(w, 0.11) * v)
    w, v = torch.tensor([0.05]), torch.tensor([[1.0, -3], [3, -1]])
    assert func.vmap(func.grad(lambda w, v: op(w, v).sum()), (None, 0))(w, v).tolist() == [[-2], [0]]
    assert func.grad(lambda w: func.vmap(op, (None, 0))(w, v * torch.tensor([[2], [1]])).sum())(w) == -2


def test_linearize():
    x = data()
    y, linear = func.linearize(wave, x)
    assert_close((y, linear(upstream(x))), (x.floor(), upstream(x) * x.sin()))


@each(*LINEAR)
def test_functionalize(case):
    layer = case.layer()
    case.check_step(func.functionalize(layer), layer)
