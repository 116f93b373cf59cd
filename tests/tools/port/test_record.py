"""`gs.record`, and the file that it writes."""

import copy
import gc
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import gradsmith as gs
from gradsmith.tools import progress
from tests.tools.port.recorded import VERSION_1, VERSION_2, assert_clean, faulty, found
from tests.tools.watch.models import Net, apply, data, mlp


def fixture_model():
    def forward(self, x, *, gain):
        h = self.act(self.norm(self.conv(x)))
        return {"logits": self.head(h.mean((2, 3)) * gain), "maps": [self.sign(h)]}

    return Net(
        forward,
        conv=nn.Conv2d(2, 3, 3, padding=1),
        norm=nn.BatchNorm2d(3),
        act=nn.PReLU(3),
        sign=gs.torch.Layer(gs.ops.sign_ste),
        head=nn.Linear(3, 2),
    )


def noisy_model(rate=0.25):
    def forward(self, x, *, gain):
        h = self.norm(self.dense(x))
        return self.drop(h) * gain, h.tanh()

    model = Net(forward, dense=nn.Linear(6, 8), norm=nn.BatchNorm1d(8), drop=nn.Dropout(rate))
    model.register_buffer("unsaved", torch.tensor(0.5), persistent=False)
    return model


def parts(path):
    """Read as docs/recordings.md describes it, without gradsmith."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    return safetensors.numpy.load_file(path), metadata, json.loads(metadata["manifest"])


def test_a_version_1_file_still_opens():
    report = gs.diff(VERSION_1, fixture_model())
    assert_clean(report)
    assert [layer.name for layer in report.layers] == ["conv", "norm", "act", "head", "sign", ""]
    assert "lacks the noise" in next(one.message for one in report.findings if one.code == "old-recording")


def test_a_version_2_file_still_opens():
    assert_clean(report := gs.diff(VERSION_2, noisy_model()))
    assert not {"old-recording", "unpaired-noise"} & {finding.code for finding in report.findings}
    port = noisy_model(0.26)
    port.norm.momentum, port.unsaved = 0.2, torch.tensor(1.0)
    report = gs.diff(VERSION_2, port)
    assert found(report, "error") == [
        ("buffer-update", "norm"),
        ("forward", "drop"),
        ("unsaved-buffer", "unsaved"),
    ]
    assert (
        "`p` is 0.25 in the reference, and 0.26 in the port"
        in report.findings[[one.code for one in report.findings].index("forward")].fix
    )


def test_a_random_layer_of_version_1_is_compared_by_its_spread(tmp_path):
    arrays, metadata, manifest = parts(VERSION_2)
    for call in manifest["calls"]:
        if call.pop("draws"):
            call["skipped"] = "it draws random numbers"
    old = {**metadata, "version": "1", "manifest": json.dumps(manifest)}
    safetensors.numpy.save_file(arrays, tmp_path / "file", old)
    torch.manual_seed(0)
    assert_clean(gs.diff(tmp_path / "file", noisy_model()))
    assert faulty(gs.diff(tmp_path / "file", noisy_model(0.6))) == ["drop"]


def test_the_file_holds_each_calls_own_share_under_an_upstream_of_both_signs(tmp_path):
    model = Net(lambda self, x: x + self.scale(self.scale(x)), scale=nn.Linear(1, 1, bias=False))
    model.scale.weight.data.fill_(3)
    gs.record(model, torch.ones(6, 1)).save(tmp_path / "file")
    arrays, metadata, manifest = parts(tmp_path / "file")
    assert (metadata["format"], metadata["version"]) == ("gradsmith-recording", "2")
    whole, first, second = manifest["calls"]
    dy = arrays[whole["result"]["grad"]]
    assert ((dy >= 0.5).sum(), (dy <= -0.5).sum()) == (3, 3)
    for call, slope in ((whole, 10), (first, 9), (second, 3)):
        ((position, argument),) = call["arguments"]["dict"]
        assert position == 0
        np.testing.assert_allclose(arrays[argument["grad"]], slope * dy, 1e-6)
    for call in (first, second):
        np.testing.assert_allclose(arrays[call["weight_grads"]["scale.weight"]], 3 * dy.sum(), atol=1e-5)
    assert whole["weight_grads"] == {}
    assert manifest["modules"][1] == {
        "names": ["scale"],
        "type": "Linear",
        "training": True,
        "settings": {"in_features": 1, "out_features": 1},
    }


def test_a_seed_fixes_the_gradient_and_the_noise(tmp_path):
    model, contents = mlp(nn.Dropout), []
    for seed in (1, 1, 2):
        torch.rand(1)
        gs.record(model, data(), seed=seed).save(tmp_path / "file")
        contents.append(parts(tmp_path / "file")[2])
    assert contents[0] == contents[1] != contents[2]


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_its_arguments_and_the_generator_stay_as_they_were(fails):
    def forward(self, x):
        self.count += 1
        self.history.append(x)
        return self.net(x.relu_()) * (1 / (not fails))

    net = nn.Sequential(
        nn.BatchNorm1d(6), nn.Dropout(), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2))
    )
    model, x = Net(forward, net=net, count=0, history=[]), data()
    net[0].weight.grad = torch.ones(6)
    before, state, address = copy.deepcopy(model.state_dict()), torch.get_rng_state(), net[0].bias.data_ptr()
    if fails:
        with pytest.raises(ZeroDivisionError):
            gs.record(model, x)
    else:
        with torch.no_grad():
            gs.record(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.count, model.history, net[0].bias.grad, net[0].bias.data_ptr()) == (0, [], None, address)
    assert net[0].weight.grad.tolist() == [1] * 6
    assert torch.equal(x, data())
    assert torch.equal(torch.get_rng_state(), state)
    assert not any("_call_impl" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "needs a torch Module"),
        (mlp(), {"kwargs": [1]}, "`kwargs` is a `list`"),
        (mlp(), {"seed": -1}, "whole number"),
        (nn.LazyLinear(2), {}, "Call it once"),
        (apply(lambda x: None), {}, "holds no tensor"),
        (nn.Linear(6, 1, device="meta"), {}, "cannot hold"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.record(model, data(), **options)


def test_saving_is_all_or_nothing(tmp_path, monkeypatch):
    recording, path = gs.record(mlp(), data()), tmp_path / "file"
    path.write_text("old")
    mode = path.stat().st_mode

    def run_out_of_room(arrays, filename, metadata):
        filename.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", run_out_of_room)
        with pytest.raises(gs.GradsmithError, match="No space left"):
            recording.save(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])
    with pytest.raises(gs.GradsmithError, match="Cannot write"):
        recording.save(tmp_path / "missing" / "file")
    recording.save(path)
    assert path.stat().st_mode == mode


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_truncated_foreign_or_newer_file_gets_a_clear_error(tmp_path):
    whole, (arrays, metadata, _) = VERSION_1.read_bytes(), parts(VERSION_1)
    cases = [
        *((whole[:size], "cut short") for size in (0, 5, 100, len(whole) - 1)),
        (pickle.dumps(_Trap(tmp_path / "ran")), "not a safetensors file"),
        (safetensors.numpy.save(arrays), "not a recording"),
        (safetensors.numpy.save(arrays, {**metadata, "version": "3"}), r"version 3.*\nUpgrade"),
        (safetensors.numpy.save(arrays, {**metadata, "manifest": "{"}), "damaged"),
        (safetensors.numpy.save(dict(list(arrays.items())[1:]), metadata), "is missing"),
    ]
    for content, message in cases:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(gs.GradsmithError, match=message):
            gs.diff(tmp_path / "file", mlp())
    assert not (tmp_path / "ran").exists()
    for source, message in ((tmp_path, "no file"), (tmp_path / "absent", "no file"), (mlp(), "needs a path")):
        with pytest.raises(gs.GradsmithError, match=message):
            gs.diff(source, mlp())


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest.update(calls=[]),
        lambda manifest: manifest.update(modules=7),
        lambda manifest: manifest["calls"][1].update(parent=3),
        lambda manifest: manifest["calls"][1].update(name="absent"),
        lambda manifest: manifest["calls"][1].update(result={"set": []}),
        lambda manifest: manifest["calls"][1]["result"].update(dtype="load"),
        lambda manifest: manifest["calls"][1]["result"].update(
            grad=manifest["weights"][0]["value"]["tensor"]
        ),
        lambda manifest: manifest["weights"][0].update(names=[]),
        lambda manifest: manifest["calls"][1].update(
            updates={"absent": manifest["weights"][0]["value"]["tensor"]}
        ),
        lambda manifest: manifest["calls"][1].update(draws=[{"order": 0, "kind": "normal", "key": "absent"}]),
        lambda manifest: manifest["calls"][1].update(result_grads={"0": 3}),
    ],
)
def test_a_damaged_manifest_gets_a_clear_error(damage, tmp_path):
    arrays, metadata, manifest = parts(VERSION_1)
    damage(manifest)
    safetensors.numpy.save_file(arrays, tmp_path / "file", {**metadata, "manifest": json.dumps(manifest)})
    with pytest.raises(gs.GradsmithError, match="damaged"):
        gs.diff(tmp_path / "file", fixture_model())


def test_a_file_is_read_a_layer_at_a_time(tmp_path):
    model = nn.Sequential(*(nn.LayerNorm(64) for _ in range(40)))
    for layer in model:
        nn.init.normal_(layer.weight)
    gs.record(model, data(512, 64)).save(tmp_path / "file")
    # Read before the outermost call, which needs all its children's results.
    peaks = []
    model.register_forward_pre_hook(lambda *_: peaks.append(tracemalloc.get_traced_memory()[1]))
    gs.diff(VERSION_1, fixture_model())  # imports
    gc.disable()
    tracemalloc.start()
    try:
        gs.diff(tmp_path / "file", model)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peaks[0] < (tmp_path / "file").stat().st_size / 3


def test_only_long_runs_show_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE", 60)
    recording = gs.record(mlp(), data())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "PATIENCE", 0)
    gs.diff(recording, mlp())
    gs.record(mlp(), data())
    printed = capsys.readouterr()
    assert printed.out == ""
    assert {"gs.diff, calls: 3 of 4", "gs.record, calls: 3 of 4"} < set(printed.err.splitlines())


def test_a_header_past_the_limit_is_refused_on_saving_and_named_on_reading(tmp_path):
    class Labelled(nn.Module):
        def forward(self, x, label):
            return x * 2

    path = tmp_path / "long.safetensors"
    with pytest.raises(
        gs.GradsmithError, match=r"header of 100\.0 MB, and the limit of safetensors is 100 MB"
    ):
        gs.record(Labelled(), torch.ones(1), "a" * 10**8).save(path)
    assert not list(tmp_path.iterdir())
    with path.open("wb") as file:
        file.write((101 * 10**6).to_bytes(8, "little"))
        file.truncate(102 * 10**6)
    with pytest.raises(gs.GradsmithError, match=r"header of 101\.0 MB.*\nRecord fewer calls"):
        gs.diff(path, Labelled())
