"""What a tool changes is put back, whenever Ctrl-C comes and whichever device draws the noise."""

import contextlib
import signal
import sys

import mindspore as ms
import pytest
import torch
from mindspore.graph.api import _pynative_executor as executor
from torch import nn

import gradsmith as gs
from gradsmith.adapters.undo import Undo
from tests.processes import run_python
from tests.tools.watch.test_unchanged import hooks_on

# Python drops an interrupt that comes during a finaliser.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def _python_takes_ctrl_c():
    """A job in the background starts with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupted(action, moment=None, only=None):
    """Runs `action`, with Ctrl-C at one of the places in our code where Python looks for signals.

    Returns how many places it has passed. With `only`, those are in functions of that name.
    """
    passed = 0

    def on_event(frame, event, argument):
        nonlocal passed
        if only not in (None, frame.f_code.co_name):
            return
        # The callers too, since contextlib and the frameworks do some of our work.
        names = [one.f_globals.get("__name__", "") for one in (frame, frame.f_back) if one]
        if event in ("call", "c_return") and any(name.startswith("gradsmith.") for name in names):
            passed += 1
            if passed == moment:
                signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(on_event)
        try:
            action()
        finally:
            sys.setprofile(None)
    return passed


def assert_no_trace(action, state, tries=25):
    """The start and the end, where things are changed and put back, get as many tries each as the rest."""
    action()
    before, total = state(), interrupted(action)
    assert total > 2 * tries
    moments = {*range(1, 400, 400 // tries), *range(1, total, total // tries)}
    for moment in sorted(moments | {total - one for one in moments}):
        interrupted(action, moment)
        assert state() == before, moment


def torch_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def torch_state(model):
    weights = [(id(one), one.data_ptr(), one.tolist()) for one in model.parameters()]
    modes = [one.training for one in model.modules()], signal.getsignal(signal.SIGINT)
    return hooks_on(model), weights, modes, torch.get_rng_state().tolist()


def test_an_interrupt_at_every_place_in_a_block_undoes_all():
    table = {"kept": 0}

    def action():
        with Undo() as undo:
            undo.override(table, "kept", 1)
            undo.override(table, "new", 2)

    for moment in range(interrupted(action) + 1):
        interrupted(action, moment)
        assert table == {"kept": 0}, moment


def test_an_interrupt_that_was_put_off_is_not_lost():
    done = []

    def action():
        with Undo() as undo:
            undo.callback(done.append, True)
            undo.callback(signal.raise_signal, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        action()
    assert done


def test_watch_leaves_no_hook():
    model, x = torch_model(0), torch.ones(2)

    def action():
        with gs.watch(model):
            model(x).sum().backward()

    assert_no_trace(action, lambda: torch_state(model), tries=60)


def test_diff_leaves_the_port_as_it_was():
    recording, port = gs.record(torch_model(0).eval(), torch.ones(2)), torch_model(1)
    assert_no_trace(lambda: gs.diff(recording, port), lambda: torch_state(port))


def test_mindspore_is_left_as_it_was():
    cell, x = ms.nn.Dense(2, 2), ms.Tensor([[1.0, 2.0]])
    recording = gs.record(ms.nn.Dense(2, 2), x)

    def watch():
        with gs.watch(cell):
            ms.grad(cell, 0, cell.trainable_params())(x)

    def state():
        hooks = len(cell._forward_pre_hook), "_run_construct" in vars(cell), len(cell.weight.hooks())
        return hooks, cell.weight.asnumpy().tolist(), executor.is_saved_tensor_hook_active()

    assert_no_trace(watch, state, tries=20)
    assert_no_trace(lambda: gs.diff(recording, cell), state, tries=10)
    # MindSpore 2.10 segfaults if this Python function of its own raises under a node's `register_prehook`.
    before, total = state(), interrupted(watch, only="register_hook")
    assert total > 4
    for moment in range(total):
        interrupted(watch, moment + 1, only="register_hook")
        assert state() == before, moment


def test_a_device_other_than_cuda_is_seeded_and_restored():
    """The device is torch's slot for outside back ends, with a generator on the CPU."""
    run_python("""
        import types
        import torch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        import gradsmith as gs

        generator = torch.Generator().manual_seed(5)
        device = types.ModuleType("npu")
        vars(device).update(
            is_available=lambda: True,
            is_initialized=lambda: True,
            device_count=lambda: 1,
            current_device=lambda: 0,
            manual_seed=generator.manual_seed,
            get_rng_state=lambda index: generator.get_state(),
            set_rng_state=lambda state, index: generator.set_state(state),
        )
        _setup_privateuseone_for_python_backend("npu", device)

        class Noisy(torch.nn.Module):
            def forward(self, x):
                return x + torch.rand(x.shape, generator=generator)

        before, x = generator.get_state(), torch.ones(3)
        assert gs.check(Noisy(), x, ignore=["unsupported"])._data()["inputs"][0]["compared"] > 1000
        gs.diff(gs.record(Noisy(), x), Noisy())
        assert torch.equal(generator.get_state(), before)
    """)
