"""Threads, workers, and models that move between processes and releases."""

import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch.utils.data import DataLoader

import gradsmith as gs
from tests.frameworks.torch.cases import CASES, CHANNEL, Together, data, round_ste
from tests.frameworks.torch.nodes import both_ways
from tests.processes import ROOT, run_python

FIXTURES = ROOT / "tests" / "fixtures" / "torch"


def test_a_pickle_names_only_public_modules():
    stream = pickle.dumps(torch.nn.ModuleList(case.layer() for case in CASES), protocol=2)
    named = {argument for opcode, argument, _ in pickletools.genops(stream) if opcode.name == "GLOBAL"}
    assert {name for name in named if "gradsmith" in name} == {
        "gradsmith.torch Layer",
        *(f"gradsmith.ops {op}" for op in ("sign_ste", "rbf", "lower_bound", "prelu", "rrelu")),
    }


def test_layers_pickled_by_the_first_release_still_work():
    layers = torch.load(FIXTURES / "layers-0.1.pt", weights_only=False)
    for case, layer in zip(CASES, layers, strict=True):
        assert repr(layer) == repr(case.layer())
        case.check_step(layer, layer)
        layer.reset_parameters()
        case.check_step(layer, layer)


def test_a_state_dict_of_the_first_release_still_loads():
    model = Together()
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(torch.load(FIXTURES / "state-0.1.pt"))
    model.check_step(model)


@pytest.fixture(scope="module")
def fresh_process(tmp_path_factory):
    """What a new process finds. Its very first call of any op is inside `torch.compile`."""
    folder, model = tmp_path_factory.mktemp("models"), Together()
    model.check_step(model)
    torch.save(model, folder / "saved.pt")
    (folder / "pickled").write_bytes(pickle.dumps((model, gs.torch.Layer(round_ste))))
    code = """
        import pickle, sys
        import torch
        import gradsmith as gs

        assert "gradsmith.frameworks.torch.backend" not in sys.modules
        first = torch.compile(lambda x: gs.ops.sign_ste(x), fullgraph=True, backend="aot_eager")
        x = torch.tensor([0.5, 2], requires_grad=True)
        print("compiled", torch.autograd.grad(first(x).sum(), x)[0].tolist())

        saved = torch.load("saved.pt", weights_only=False)
        saved.check_step(saved)
        model, rounding = pickle.loads(open("pickled", "rb").read())
        model.check_step(model)
        print("loaded", torch.autograd.grad(rounding(x).sum(), x)[0].tolist())
    """
    return run_python(code, cwd=folder).splitlines()


def test_the_first_call_may_be_compiled(fresh_process):
    assert "compiled [1.0, 0.0]" in fresh_process


def test_a_whole_model_loads_in_another_process(fresh_process):
    assert "loaded [1.0, 1.0]" in fresh_process


@both_ways
def test_threads_share_an_op_from_its_first_call():
    new = gs.op(lambda x, weight: gs.ops.prelu(x, weight))
    threads = 4
    start = Barrier(threads)

    def work(index):
        layer, model = gs.torch.Layer(new, weight=gs.Param(CHANNEL.layer().weight, axis=1)), Together()
        start.wait()
        for step in range(10):
            # Large enough for a kernel to use torch's pool while the other threads run.
            CHANNEL.check_step(layer, layer, data(2, 8000 + (index + step) % 3))
            model.check_step(model)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


class Steps(torch.utils.data.Dataset):
    def __init__(self):
        self.model = Together()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.model.check_step(self.model, 2, 20_000)
        return gs.ops.rbf.explain(data())


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*")  # Python's and JAX's warnings about a parent with threads
def test_data_loader_workers(start):
    steps = Steps()
    # The parent's thread pool is running by the time of the fork.
    steps[0]
    paths = list(DataLoader(steps, None, num_workers=1, multiprocessing_context=start, timeout=120))
    assert ["fused CPU kernels" in path for path in paths] == [True, True]
