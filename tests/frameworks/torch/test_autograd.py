"""torch's autograd in eager mode: higher orders, batches, checkpoints, hooks on saved tensors and modes."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import gradsmith as gs
from tests.conformance.backends.torch import only
from tests.frameworks.torch.cases import (
    CHANNEL,
    LINEAR,
    MASK,
    NONLINEAR,
    SMOOTH,
    data,
    each,
    upstream,
    wave,
    weight_gradient,
)
from tests.frameworks.torch.nodes import both_ways

pytestmark = both_ways


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@each()
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_a_plain_step(case, path):
    layer = case.layer()
    with only(path):
        case.check_step(layer, layer)


@each()
def test_double_backward(case):
    x, layer = data().requires_grad_(), case.layer()
    dy = upstream(x).requires_grad_()
    y = layer(x)
    (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
    case.check(x, y, dy.detach(), dx.detach())
    by_x, by_dy, *by_weight = torch.autograd.grad(
        dx.sum(), (x, dy, *layer.parameters()), materialize_grads=True
    )
    x, y, dy = x.detach(), y.detach(), dy.detach()
    assert_close(by_x, case.curvature(x) * dy)
    assert_close(by_dy, case.gradient(x, y, dy) / dy)
    assert_close(by_weight, [(dy * (x <= 0)).sum((0, 2))] if case is CHANNEL else [])


def test_every_order_follows_the_rule():
    x = data().requires_grad_()
    y = wave(x)
    for expected in (x.sin(), x.cos(), -x.sin(), -x.cos()):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_close(y, expected)


def test_torchs_own_checks_pass_for_a_true_derivative():
    op = gs.op(lambda x, w: gs.ops.rbf(x * w) + gs.ops.prelu(x, w))
    inputs = data(1, 2).double().requires_grad_(), torch.tensor([0.3, 0.7]).double().requires_grad_()
    assert torch.autograd.gradcheck(
        op, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(op, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@each(*LINEAR)
def test_forward_mode(case):
    x = data()
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(case.layer()(forward_ad.make_dual(x, upstream(x))))
    case.check(x, y, upstream(x), tangent)


def test_forward_mode_refuses_only_what_passes_through_a_nonlinear_rule():
    x, layer = data(), NONLINEAR.layer()
    with forward_ad.dual_level():
        NONLINEAR.check(x, layer(x))
        with pytest.raises(gs.GradsmithError, match=r"(?s)`lower_bound`.*not linear in `dy`.*reverse mode"):
            layer(forward_ad.make_dual(x, x))


@each()
@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_gradients(case, create_graph):
    x = data().requires_grad_()
    y, dys = case.layer()(x), torch.stack([upstream(x), -upstream(x)])
    (dxs,) = torch.autograd.grad(y, x, dys, is_grads_batched=True, create_graph=create_graph)
    for dy, dx in zip(dys, dxs, strict=True):
        case.check(x, y, dy, dx.detach())


@pytest.mark.parametrize("outer", ["reverse-mode", "forward-mode"])
def test_a_vectorized_hessian(outer):
    x = data().flatten()[:5]
    hessian = torch.autograd.functional.hessian(
        lambda x: wave(x).sum(), x, vectorize=True, outer_jacobian_strategy=outer
    )
    assert_close(hessian, x.cos().diag())


def test_batched_gradients_keep_their_history():
    x, weight = data().flatten()[:5].requires_grad_(), torch.tensor(0.5, requires_grad=True)
    op = gs.op(lambda x, weight: wave(x) * weight)
    by_x, _ = torch.autograd.functional.jacobian(op, (x, weight), vectorize=True, create_graph=True)
    assert_close(torch.autograd.grad(by_x.sum(), (x, weight)), (x.cos() / 2, x.sin().sum()))


def test_batched_gradients_inside_batched_gradients_keep_their_history():
    def jacobian(function):
        return lambda x: torch.autograd.functional.jacobian(function, x, vectorize=True, create_graph=True)

    x = data().flatten()[:3].requires_grad_()
    second = jacobian(jacobian(wave))(x)
    assert_close(torch.autograd.grad(second.sum(), x)[0], -x.sin())


@each()
def test_retain_graph(case):
    x = data().requires_grad_()
    y = case.layer()(x)
    for dy, retain in ((upstream(x), True), (-upstream(x), False)):
        case.check(x, y, dy, *torch.autograd.grad(y, x, dy, retain_graph=retain))
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.backward(dy)


@each()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant):
    layer = case.layer()
    with only("kernels"):
        case.check_step(lambda x: checkpoint.checkpoint(layer, x, use_reentrant=reentrant), layer)


@each()
def test_selective_checkpointing(case):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.exp.default])

    layer = case.layer()
    case.check_step(
        lambda x: checkpoint.checkpoint(layer, x, use_reentrant=False, context_fn=contexts), layer
    )


def test_a_checkpoint_recomputed_on_another_path_raises():
    x = data().requires_grad_()
    y = checkpoint.checkpoint(MASK.layer(), x, use_reentrant=False)
    with Operators(), pytest.raises(checkpoint.CheckpointError):
        y.backward(upstream(x))


def _spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def _reversed_axes(tensor):
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


HOOKS = {
    "save_on_cpu": save_on_cpu,
    "spaced": lambda: saved_tensors_hooks(_spaced, lambda t: t),
    "reversed axes": lambda: saved_tensors_hooks(_reversed_axes, lambda t: t),
    "float64": lambda: saved_tensors_hooks(torch.Tensor.double, lambda t: t),
    "float16": lambda: saved_tensors_hooks(torch.Tensor.half, lambda t: t),
    "float16 and back": lambda: saved_tensors_hooks(lambda t: (t.half(), t.dtype), lambda p: p[0].to(p[1])),
}


@each()
@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_hooks_that_change_a_saved_tensor(case, hooks, path):
    layer = case.layer()
    with HOOKS[hooks](), only(path):
        case.check_step(layer, layer, rtol=1e-3, atol=1e-5)


@each()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_leaves_the_dtype_of_the_data(case, dtype):
    x, layer = data().to(dtype).requires_grad_(), case.layer()
    with torch.autocast("cpu", torch.bfloat16), only("kernels"):
        y = layer(x)
    y.backward(upstream(x))
    case.check(x, y, upstream(x), x.grad)
    if case is CHANNEL:
        assert_close(layer.weight.grad, weight_gradient(x.float(), upstream(x).float()))


@each()
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(case, mode):
    x, layer = data().requires_grad_(), case.layer()
    with mode(), only("kernels"):
        y = layer(x)
    assert not y.requires_grad
    assert y.is_inference() == (mode is torch.inference_mode)
    case.check(x, y)
    case.check_step(layer, layer)


@each(SMOOTH, CHANNEL)
def test_modifying_a_saved_input_raises(case):
    x = data().requires_grad_().clone()
    y = case.layer()(x)
    x.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each(MASK, NONLINEAR)
def test_an_input_saved_as_bits_may_be_modified(case):
    def run(x):
        copy = x.clone()
        y = case.layer()(copy)
        copy.fill_(9)
        return y

    case.check_step(run)


@each()
def test_a_dispatch_mode_sees_the_work_of_both_passes(case):
    x, layer = data().requires_grad_(), case.layer()
    dy, y = upstream(x), layer(x)
    with Operators() as backward:
        (dx,) = torch.autograd.grad(y, x, dy)
    case.check(x, y, dy, dx)
    with Operators() as forward:
        y = layer(x)
    case.check(x, y, dy, *torch.autograd.grad(y, x, dy))
    for mode in (forward, backward):
        assert {torch.ops.aten.where.self, torch.ops.aten.exp.default} & set(mode.seen)


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@each()
@pytest.mark.parametrize("mode", [Passing, lambda: torch.device("meta")], ids=["passing", "default device"])
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_function_modes(case, mode, path):
    x, layer = data().requires_grad_(), case.layer()
    dy = upstream(x)
    with mode(), only(path):
        y = layer(x)
        y.backward(dy)
    case.check(x, y, dy, x.grad)


class Tagged(torch.Tensor):
    pass


@each()
def test_a_tensor_subclass_is_kept(case):
    def run(x):
        y = layer(x.as_subclass(Tagged))
        assert type(y) is Tagged
        return y.as_subclass(torch.Tensor)

    layer = case.layer()
    case.check_step(run, layer)


@each()
@pytest.mark.parametrize("fake", [False, True], ids=["meta", "fake"])
def test_tensors_without_data(case, fake):
    with torch._subclasses.FakeTensorMode() if fake else torch.device("meta"):
        layer, x = case.layer(), torch.empty(2, 3, 4, dtype=torch.float16, requires_grad=True)
        y = layer(x)
        y.sum().backward()
    for made, like in ((y, x), *((leaf.grad, leaf) for leaf in (x, *layer.parameters()))):
        assert (type(made), made.shape, made.dtype, made.device) == (
            type(x),
            like.shape,
            like.dtype,
            x.device,
        )


def test_anomaly_detection_names_our_backward():
    y = gs.op(lambda x: gs.sqrt(x))(torch.tensor([-1.0], requires_grad=True))
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match="Gradsmith"),
        pytest.raises(RuntimeError, match=r"GradsmithBackward.*nan"),
    ):
        y.backward()


def test_vjp_runs_on_kernels_when_nothing_needs_a_gradient():
    x, weight = data(), torch.tensor([[0.125], [0.25], [-0.5]])
    dy = upstream(x)
    with only("kernels"):
        dx, dweight = gs.ops.prelu.vjp(dy, x, weight)
        (masked,) = gs.ops.sign_ste.vjp(2, x)
    assert_close(dx, CHANNEL.gradient(x, None, dy))
    assert_close(dweight[:, 0], weight_gradient(x, dy))
    assert_close(masked, 2.0 * (x.abs() <= 1))


@pytest.mark.parametrize("wanted", [0, 1], ids=["dy", "x"])
def test_vjp_can_be_differentiated(wanted):
    dy, x = given = upstream(data()), data()
    given[wanted].requires_grad_()
    wave.vjp(dy, x)[0].sum().backward()
    assert_close(given[wanted].grad, (x.sin(), dy * x.cos())[wanted])


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_rule_sees_a_sparse_gradient_summed(create_graph):
    table = torch.zeros(3, 1, requires_grad=True)
    rows = torch.nn.functional.embedding(torch.tensor([0, 0, 2]), gs.ops.lower_bound(table, 1.0), sparse=True)
    dy = torch.tensor([[1.0], [-3], [1]])
    assert torch.autograd.grad(rows, table, dy, create_graph=create_graph)[0].tolist() == [[-2], [0], [0]]
