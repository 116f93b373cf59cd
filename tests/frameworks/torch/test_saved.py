"""What an op saves for backward, counted through torch's own hooks."""

import gc
import weakref

import pytest
import torch

import gradsmith as gs
from tests.conformance.backends.torch import only
from tests.frameworks.torch.nodes import both_ways

pytestmark = both_ways

N = 4096


@pytest.fixture(params=["kernels", "portable"], autouse=True)
def _path(request):
    with only(request.param):
        yield


def saved_by(op, *inputs, **options):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        result = op(*inputs, **options)
    return result, saved


@pytest.mark.parametrize(
    ("op", "others", "options", "size"),
    [
        (gs.ops.sign_ste, (), {}, N // 8),
        (gs.ops.sign_ste, (), {"clip": None}, 0),
        (gs.ops.lower_bound, (0.11,), {}, N // 8),
        (gs.ops.lower_bound, (torch.zeros(N),), {}, N // 8),
        (gs.ops.leaky_relu, (), {}, N // 8),
        (gs.ops.prelu, (torch.ones(1),), {}, N // 8 + 4),
        (gs.ops.prelu, (torch.ones(1, requires_grad=True),), {}, 4 * N + 4),
        (gs.ops.pact, (torch.ones(1, requires_grad=True),), {}, 2 * N // 8),
        (gs.ops.round_ste, (), {}, 0),
        (gs.ops.absmax_quantize, (), {"group": 32}, 0),
        (gs.ops.nvfp4_quantize, (), {}, 0),
        (gs.ops.bitnet_weight, (), {}, 0),
        (gs.ops.synaptic_lif, (), {}, 4 * N),
        (gs.ops.stochastic_round, (), {}, 0),
        (gs.ops.mish, (), {}, 4 * N),
    ],
)
def test_the_least_is_saved(op, others, options, size):
    result, saved = saved_by(op, torch.randn(N, requires_grad=True), *others, **options)
    assert sum(tensor.untyped_storage().nbytes() for tensor in saved) == size
    assert result.data_ptr() not in [tensor.data_ptr() for tensor in saved]


def test_nothing_is_saved_when_no_gradient_is_wanted():
    assert saved_by(gs.ops.rbf, torch.randn(N))[1] == []


@pytest.mark.parametrize("op", [gs.ops.sign_ste, gs.ops.rbf, gs.op(lambda x: x)])
def test_the_result_may_be_modified_in_place(op):
    x = torch.linspace(-2, 2, 9, requires_grad=True)
    (expected,) = torch.autograd.grad((op(x) * 3).sum(), x)
    assert torch.equal(torch.autograd.grad(op(x).mul_(3).sum(), x)[0], expected)
    assert torch.equal(x, torch.linspace(-2, 2, 9))


def test_an_input_that_is_saved_as_bits_is_not_kept_alive():
    hidden = torch.randn(N, requires_grad=True) * 2
    result, alive = gs.ops.sign_ste(hidden), weakref.ref(hidden.untyped_storage())
    del hidden
    assert result.requires_grad
    assert alive() is None


@pytest.mark.parametrize("op", [gs.ops.sign_ste, gs.ops.rbf])
def test_the_result_dies_without_the_garbage_collector(op):
    gc.disable()
    try:
        x = torch.randn(8, requires_grad=True)
        result = op(x)
        alive = weakref.ref(result), weakref.ref(x)
        del result, x
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_autocast_keeps_a_small_bound_in_float32():
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(gs.ops.lower_bound(torch.zeros(2), 1e-9), torch.full((2,), 1e-9))
