"""The tools, on models and examples that live on a GPU."""

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.tools.doctor import self_test
from tests.frameworks.torch.conftest import TORCHS_OWN
from tests.kernels.gpu.watching import require_gpu, watching
from tests.tools.check import faulty, sound

require_gpu()
pytestmark = pytest.mark.filterwarnings(*TORCHS_OWN)


def net(eps=1e-5):
    torch.manual_seed(0)
    activation = gs.torch.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=16, axis=1))
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16, eps), activation, nn.Linear(16, 2))


def batch():
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(1))


def test_watching_gives_the_figures_of_the_cpu():
    runs = []
    for device in ("cpu", "cuda"):
        model = net().to(device)
        with gs.watch(model) as run:
            model(batch().to(device)).square().sum().backward()
        run.assert_ok(strict=True)
        runs.append(run)
    for on_cpu, on_gpu in zip(*(run.calls for run in runs), strict=True):
        assert on_gpu.outputs["0"].std == pytest.approx(on_cpu.outputs["0"].std, rel=1e-4)
        assert on_gpu.output_grads["0"].norm == pytest.approx(on_cpu.output_grads["0"].norm, rel=1e-4)
    assert runs[1].calls[3].saved_bytes == runs[0].calls[3].saved_bytes > 0
    norms = [run.parameters["2.weight"].grad.norm for run in runs]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


def test_watching_finds_a_nan_under_mixed_precision():
    model, scaler = net().cuda(), torch.amp.GradScaler(init_scale=4)
    model[2].weight.data[3] = torch.nan
    with gs.watch(model, scaler=scaler) as run:
        with torch.autocast("cuda"):
            loss = model(batch().cuda()).float().sum()
        scaler.scale(loss).backward()
    (error,) = (finding for finding in run.findings if finding.severity == "error")
    assert (error.code, error.where.partition(".")[0]) == ("nonfinite-value", "2")


@pytest.mark.parametrize("subject", [sound.Sign, sound.Softmax, sound.Log, gs.ops.mish])
def test_a_sound_op_passes_its_check_and_the_generator_is_left_alone(subject):
    x = batch().abs().cuda()
    state = torch.cuda.get_rng_state()
    gs.check(subject, x).assert_ok(strict=True)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_check_finds_an_overwritten_gradient():
    report = gs.check(faulty.TutorialSign, batch().cuda())
    assert "mutates-grad" in {finding.code for finding in report.findings}


def test_a_function_lifts_from_an_example_on_the_gpu():
    x = batch().cuda()
    op = gs.lift(sound.Sign, x)
    with watching():
        assert torch.equal(op(x), sound.Sign.apply(x))


@pytest.mark.parametrize(("reference", "port"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_port_is_proved_across_devices(reference, port, tmp_path):
    path = tmp_path / "net.safetensors"
    gs.record(net().to(reference), batch().to(reference)).save(path)
    assert gs.diff(path, net().to(port)).first is None
    assert gs.diff(path, net(eps=1e-2).to(port)).first == "1"


def test_the_doctor_finds_the_kernels():
    row = self_test._through_autograd("GPU", "torch", "", torch.ones(1, device="cuda"))
    assert row.outcome == "passed"
    assert "Triton kernels" in row.detail
