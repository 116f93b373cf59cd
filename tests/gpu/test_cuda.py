"""What only a real GPU can show."""

import pytest
import torch

import gradsmith as gs
from tests.frameworks.torch import test_gpu_emitting, test_gpu_launch
from tests.frameworks.torch.test_kernels import check_prelu, fresh_prelu, integers
from tests.kernels.gpu import test_row_launch, test_scan_launch
from tests.kernels.gpu.watching import require_gpu, watching

require_gpu()


class TestLaunch(test_gpu_launch.TestLaunch):
    device = "cuda"
    watching = staticmethod(watching)


class TestScans(test_scan_launch.TestScans):
    device = "cuda"
    watching = staticmethod(watching)


class TestRows(test_row_launch.TestRows):
    device = "cuda"
    watching = staticmethod(watching)


class TestEmitted(test_gpu_emitting.TestEmitted):
    device = "cuda"


def training_step(op, x, weight, gain):
    y = op(gs.ops.sign_ste(x) + x, weight, gain=gain)
    return y, *torch.autograd.grad(y, (x, weight), torch.ones_like(y))


def operands():
    x, weight = (integers(*shape).cuda().requires_grad_() for shape in ((8, 16, 40), (16, 1)))
    return x, weight, torch.ones((), device="cuda")


def assert_as_portable(results, *arguments):
    with gs.config(kernels=False):
        expected = training_step(*arguments)
    assert all(map(torch.equal, results, expected))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_warm_step_never_waits_for_the_device():
    arguments = (fresh_prelu(), *operands())
    with watching():
        training_step(*arguments)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = training_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_as_portable(results, *arguments)


def warm_up(*arguments):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        training_step(*arguments)
    torch.cuda.current_stream().wait_stream(side)


def test_a_cuda_graph_replays_the_kernels_on_new_data_and_options():
    _, x, _, gain = arguments = (fresh_prelu(), *operands())
    graph = torch.cuda.CUDAGraph()
    with watching() as log:
        warm_up(*arguments)
        with torch.cuda.graph(graph):
            results = [result.detach() for result in training_step(*arguments)]
    assert len(log.started) == 8
    x.detach().neg_()
    gain.fill_(3)
    graph.replay()
    assert_as_portable(results, *arguments)


def test_a_capture_survives_an_op_that_was_not_warmed_up():
    given, graph = operands(), torch.cuda.CUDAGraph()
    with watching(may_go_portable=True):
        warm_up(fresh_prelu(), *given)
        with pytest.warns(UserWarning, match="being captured"), torch.cuda.graph(graph):
            results = [result.detach() for result in training_step(fresh_prelu(), *given)]
    graph.replay()
    assert_as_portable(results, fresh_prelu(), *given)


def test_kernels_run_on_the_current_stream():
    x, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    with watching():
        gs.ops.sign_ste(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            # On any other stream, the kernel would run before the fill.
            torch.cuda._sleep(200_000_000)
            y = gs.ops.sign_ste(x.fill_(-1))
    side.synchronize()
    assert y.eq(-1).all()


def test_kernels_run_on_the_device_of_their_tensors():
    """It has more to show on a machine with several."""
    op = fresh_prelu()
    for index in range(torch.cuda.device_count()):
        x, weight = (integers(*shape).cuda(index) for shape in ((3, 40), (3, 1)))
        with watching() as log:
            results = check_prelu(op, x, weight, x)
        assert len(log.loaded) == 2
        assert {result.device.index for result in results} == {index}
        assert torch.cuda.current_device() == 0


def test_config_reaches_the_thread_that_runs_backward():
    with watching(may_go_portable=True) as log, gs.config(kernels=False):
        training_step(fresh_prelu(), *operands())
    assert not log.loaded


def test_more_than_two_billion_elements():
    """It takes 14 GB."""
    x = torch.full((2, 2**30 + 16), 2.0, dtype=torch.float16, device="cuda")
    x[1, -3:] = -0.5
    weight = torch.tensor([[1.0], [4.0]], device="cuda", requires_grad=True)
    with watching():
        y = gs.ops.prelu(x, weight)
        assert y[1, -4:].tolist() == [2, -2, -2, -2]
        assert torch.autograd.grad(y, weight, x)[0].tolist() == [[0], [0.75]]
        del y
        (dx,) = torch.autograd.grad(gs.ops.sign_ste(x.requires_grad_()), x, x.detach())
    assert dx[1, -4:].tolist() == [0, -0.5, -0.5, -0.5]
