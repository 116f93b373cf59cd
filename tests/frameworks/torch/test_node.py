"""The native node does what the Python Function does. Most files of this folder also run both ways."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

import gradsmith as gs
from gradsmith.frameworks.torch import portable
from tests.frameworks.torch import nodes
from tests.frameworks.torch.cases import data, upstream, wave
from tests.processes import run_python

pytestmark = nodes.both_ways


@gs.op
def pair(x, weight):
    return x * weight, gs.sin(x)


@gs.scan
def leaky(x, decay, v=gs.State(0.0)):
    return decay * v + x, decay * v + x


@gs.op
def shared_out(x, weight):
    return weight * x / gs.sum(x * x)


def leaky_loop(x, decay):
    v = 0
    return torch.stack([v := decay * v + row for row in x])


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (gs.ops.prelu, lambda x, w: torch.where(x > 0, x, x * w)),
        (lambda x, w: sum(pair(x, w)), lambda x, w: x * w + x.sin()),
        (lambda x, w: pair(x, w)[0], torch.mul),
        (leaky, leaky_loop),
        (
            lambda x, w: leaky(x, w, v=x[0], return_state=True)[1],
            lambda x, w: leaky_loop(x[[0, 0, 1]], w)[-1],
        ),
        (shared_out, lambda x, w: w * x / (x * x).sum(-1, keepdim=True)),
    ],
    ids=["elementwise", "tuple", "unused result", "scan", "last state", "reduction"],
)
def test_every_kind_of_op_runs_without_python_once_its_layout_is_known(ours, torchs, node):
    inputs = data().requires_grad_(), torch.tensor([[0.5], [0.25], [-1]], requires_grad=True)
    for _ in range(2):
        node.asked.clear()
        actual, expected = (
            (y, torch.autograd.grad(y, inputs, upstream(y))) for y in (ours(*inputs), torchs(*inputs))
        )
        assert_close(actual, expected)
    assert node.asked == []
    assert (node.by_node, node.by_python) == ((2, 0) if node.is_native else (0, 2))


def test_the_node_is_named_and_explained(node):
    x = data().requires_grad_()
    y = gs.ops.rbf(x)
    assert isinstance(y.grad_fn, BackwardCFunction) != node.is_native
    assert "grad_fn=<GradsmithBackward>" in repr(y)
    assert ("the native autograd node" in gs.ops.rbf.explain(x)) == node.is_native
    assert ("`gradsmith build`" in gs.ops.rbf.explain(x)) != node.is_native


def test_a_transform_takes_no_route_that_a_plain_call_has_left(node):
    x = data().requires_grad_()
    wave(x)
    assert_close(torch.func.grad(lambda x: wave(x).sum())(x), x.sin())
    assert_close(torch.vmap(lambda scale: scale * wave(x))(torch.ones(1))[0], x.floor())
    if hasattr(torch.jit, "trace"):  # torch 2.16 removed it.
        assert_close(torch.jit.trace(lambda x: wave(x), x, check_trace=False)(x + 1), x.floor() + 1)
    assert node.by_node + node.by_python == 1


def test_hooks_on_the_node_and_its_result():
    x = data().requires_grad_()
    y = wave(x)
    y.retain_grad()
    y.register_hook(lambda dy: dy * 2)
    y.grad_fn.register_prehook(lambda dys: (dys[0] * 3,))
    y.grad_fn.register_hook(lambda dxs, dys: (dxs[0] * 5,))
    y.sum().backward()
    assert_close((y.grad, x.grad), (torch.full_like(x, 2), 30 * x.sin()))


@pytest.mark.parametrize("hook", [0, 1], ids=["pack", "unpack"])
def test_an_error_in_a_hook_arrives_as_it_is(hook):
    hooks, x = [lambda tensor: tensor] * 2, data().requires_grad_()
    hooks[hook] = lambda tensor: {}["mine"]
    with pytest.raises(KeyError, match="mine"), saved_tensors_hooks(*hooks):
        wave(x).sum().backward()
    assert_close(torch.autograd.grad(wave(x).sum(), x)[0], x.sin())


def test_a_missing_dy_counts_as_zeros_for_one_result_and_as_nothing_for_several():
    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: None)

    x = data().requires_grad_()
    Drop.apply(pair(x, 2)[0]).sum().backward()
    assert x.grad is None
    Drop.apply(gs.ops.round_ste.with_grad(lambda dy, x: dy + 1)(x)).sum().backward()
    assert_close(x.grad, torch.ones_like(x))


def test_a_second_backward_raises_even_if_nothing_was_saved():
    y = gs.ops.round_ste(data().requires_grad_())
    y.backward(y)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward(y)


def test_kernels_may_be_switched_off_between_forward_and_backward(monkeypatch):
    x, evaluated, evaluate = data().requires_grad_(), [], portable.evaluate
    monkeypatch.setattr(portable, "evaluate", lambda *given: evaluated.append(1) or evaluate(*given))
    y = wave(x).sum()
    for kernels in (True, False, True):
        evaluated.clear()
        with gs.config(kernels=kernels):
            assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], x.sin())
        assert bool(evaluated) != kernels


def test_a_graph_keeps_its_op_alive_and_then_frees_it():
    op, x = gs.op(lambda x: x * x), data().requires_grad_()
    y, alive = op(x).sum(), weakref.ref(op._definition.bind((x,), {})[0])
    del op
    gc.collect()
    y.backward()
    assert_close(x.grad, 2 * x)
    del y
    gc.collect()
    assert alive() is None


def test_threads_run_one_graph_with_more_layouts_of_dy_than_are_remembered():
    x = torch.linspace(-2, 2, 9000, requires_grad=True)
    y = wave(x)

    def work(stride):
        dy = torch.full((len(x) * stride,), 2.0)[::stride]
        assert_close(torch.autograd.grad(y, x, dy, retain_graph=True)[0], 2 * x.sin())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [*range(1, 20)] * 2))


def test_the_tools_know_that_an_op_inside_a_function_has_a_rule():
    report = gs.check(lambda x: gs.ops.sign_ste(x) * 2, data())
    assert [finding.code for finding in report.findings] == ["surrogate"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither `fork` nor `resource`")
def test_a_long_life(node, tmp_path):
    """In a process of its own, which finds the node in the cache, and exits with a graph alive."""
    code = """
        import os, resource, sys
        import torch, gradsmith as gs

        def chain(x, length, op=gs.ops.leaky_relu):
            for _ in range(length):
                x = op(x)
            return x

        x = torch.ones(4, requires_grad=True)
        print(type(chain(x, 1).grad_fn).__name__)
        peaks = []
        for _ in range(10):
            for _ in range(int(sys.argv[1]) // 1000):
                chain(x, 100).backward(x)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[-1] < 1.005 * peaks[0], peaks

        deep = chain(x, 100_000, gs.ops.mish)
        del deep

        torch.set_num_threads(2)
        large = torch.ones(1 << 20, requires_grad=True)
        y = chain(large, 1)
        if not (child := os.fork()):
            dx = torch.autograd.grad(chain(large, 1), large, y.detach())[0]
            os._exit(0 if dx.numpy().min() == 1 else 1)
        assert os.waitpid(child, 0)[1] == 0
        """
    env = {"XDG_CACHE_HOME": str(nodes.CACHE if node.is_native else tmp_path)}
    printed = run_python(code, 1_000_000 if node.is_native else 100_000, env=env)
    assert printed.strip() == ("CppFunction" if node.is_native else "GradsmithBackward")
