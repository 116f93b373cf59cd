"""PyTorch's modes on CUDA tensors, where backward runs on a thread of autograd's."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.frameworks.torch.cases import LINEAR, SMOOTH, Together, data, each
from tests.frameworks.torch.conftest import TORCHS_OWN
from tests.kernels.gpu.watching import require_gpu, watching

require_gpu()
pytestmark = pytest.mark.filterwarnings(*TORCHS_OWN)


def check_on_gpu(run, model, *shape):
    """The expected values are worked out on the CPU."""
    x = model.data(*shape).requires_grad_()
    dy = torch.linspace(-1, 1, x.numel()).view_as(x)
    model.zero_grad()
    y = run(x.cuda()).cpu()
    y.backward(dy)
    model.check(x, y, dy, x.grad)
    (weight,), row = model.parameters(), model.cases.index("channel")
    assert_close(weight.grad.cpu(), (x[row].detach().clamp(max=0) * dy[row]).sum((0, 2)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = Together().cuda()
    with watching() as log:
        check_on_gpu(lambda x: checkpoint(model, x, use_reentrant=reentrant), model)
    assert log.started


@pytest.mark.parametrize("pinned", [False, True])
def test_saving_on_the_cpu(pinned):
    model = Together().cuda()
    with watching() as log, torch.autograd.graph.save_on_cpu(pinned):
        check_on_gpu(model, model)
    assert log.started


@each()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_the_dtype_of_the_data(case, dtype):
    x, layer = data().to(dtype).requires_grad_(), case.layer().cuda()
    with watching() as log, torch.autocast("cuda", dtype):
        y = layer(x.cuda()).cpu()
        y.sum().backward()
    assert log.started
    assert y.dtype == dtype
    case.check(x.float(), y.float(), torch.ones(x.shape), x.grad.float(), rtol=0.02, atol=0.02)


def test_inductor_with_dynamic_shapes():
    model = Together().cuda()
    run = torch.compile(model, fullgraph=True, dynamic=True)
    for shape in ((2, 4), (6, 7)):
        check_on_gpu(run, model, *shape)


# Inductor captures an empty graph of its own, to hold its memory pool.
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_inductor_with_cuda_graphs():
    torch.compiler.reset()
    model = Together().cuda()
    run = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        check_on_gpu(run, model)


@each(*LINEAR)
def test_forward_mode(case):
    x, tangent = data(), torch.linspace(-1, 1, 24).view(2, 3, 4)
    y, slope = torch.func.jvp(case.layer().cuda(), (x.cuda(),), (tangent.cuda(),))
    case.check(x, y.cpu(), tangent, slope.cpu())


def test_double_backward():
    x = data().cuda().requires_grad_()
    (first,) = torch.autograd.grad(SMOOTH.layer()(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], SMOOTH.curvature(x))


def test_batched_gradients():
    x, dys = data().cuda().requires_grad_(), torch.randn(5, 2, 3, 4, device="cuda")
    y = SMOOTH.layer()(x)
    (dxs,) = torch.autograd.grad(y, x, dys, is_grads_batched=True)
    assert_close(dxs, SMOOTH.gradient(x, y, dys))
