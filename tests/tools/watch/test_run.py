"""Long runs, and the forms that a run is shown in."""

import json
import math
import re
import sys
import types

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.tools.watch import journal
from tests.tools.watch.models import Net, apply, data, mlp, notes, problems, watched


def steps_seen(run):
    return [call.inputs["0"].mean for call in run.calls if call.name == ""]


def train(model, number):
    model(torch.full((2, 6), float(number))).sum().backward()


def test_every_samples_steps_inside_one_block_or_across_many():
    model = mlp()
    with gs.watch(model, every=4) as run:
        for number in range(10):
            train(model, number)
    assert steps_seen(run) == [0, 4, 8]
    run = gs.watch(model, every=4)
    for number in range(10):
        with run:
            train(model, number)
    assert steps_seen(run) == [0, 4, 8]
    with run, pytest.raises(gs.GradsmithError, match="already"):
        run.__enter__()


def test_a_step_holds_every_call_up_to_its_backward_pass():
    model = nn.Linear(6, 6)
    with gs.watch(model, every=2) as run:
        for _ in range(4):
            model(model(model(data()))).sum().backward()
    assert [bool(call.output_grads) for call in run.calls] == [True] * 6


def test_in_inference_each_call_is_a_step():
    model = mlp().eval()
    with gs.watch(model, every=3) as run, torch.no_grad():
        for number in range(7):
            model(torch.full((6,), float(number)))
    assert steps_seen(run) == [0, 3, 6]


def test_old_steps_are_dropped_and_their_findings_kept(monkeypatch):
    model = mlp()
    with gs.watch(model, every=2) as run:
        for number in (math.nan, *range(1, 60)):
            train(model, number)
    assert steps_seen(run) == list(range(60 - 2 * journal.KEPT_STEPS, 60, 2))
    assert problems(run) == [("nonfinite-value", "(model)")]
    monkeypatch.setattr(journal, "KEPT_CALLS", 20)
    with gs.watch(model) as run:
        for number in range(30):
            train(model, number)
    assert (steps_seen(run), notes(run)) == (list(range(24, 30)), [("dropped-steps", "(model)")])


def test_log_sends_each_watched_step_to_tensorboard_once(tmp_path, monkeypatch):
    # TensorBoard's own switch for leaving TensorFlow alone, whose import takes ten seconds.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))
    from tensorboard.compat.proto.event_pb2 import Event
    from torch.utils.tensorboard import SummaryWriter

    model = mlp()
    with SummaryWriter(tmp_path) as writer, gs.watch(model, every=2) as run:
        for number in range(4):
            model.zero_grad()
            train(model, number)
            run.log(writer, number)
    logged, content = {}, next(tmp_path.iterdir()).read_bytes()
    while content:
        # Each record is its length, a checksum, an event and another checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        for value in event.summary.value:
            logged.setdefault(value.tag, []).append((event.step, value.simple_value or value.histo.sum))
    assert logged["parameter_grad_norm/2.bias"] == [(step, pytest.approx(12**0.5)) for step in (0, 2)]
    assert logged["parameter_grad/2.bias"] == [(0, 6), (2, 6)]
    assert {"grad_norm/1", "blocked/1", "saved_bytes/1", "output_std/1"} < set(logged)
    with pytest.raises(gs.GradsmithError, match="SummaryWriter"):
        run.log("runs/", 0)


def test_the_page_has_findings_first_and_json_the_same_data(tmp_path):
    run = watched(nn.Sequential(mlp(), apply(lambda x: (x * 0).sqrt())), data())
    run.save(tmp_path / "run.html")
    run.save(tmp_path / "run.json")
    page = (tmp_path / "run.html").read_text()
    parts = ["nonfinite-grad", "Gradient norm by depth", "Saved for backward", "Histograms", "Hooks in order"]
    assert sorted(parts, key=page.index) == parts
    saved = json.loads((tmp_path / "run.json").read_text())
    assert [call["outputs"]["0"]["mean"] for call in saved["calls"]] == [
        c.outputs["0"].mean for c in run.calls
    ]
    assert saved["parameters"]["0.2.bias"]["grad"]["nonfinite"] == 3
    assert (saved["ok"], len(saved["events"])) == (False, len(run.events))


def test_names_stay_text_and_the_table_fits_a_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = nn.Sequential()
    for name in ("<script>", "[red]", "long" * 30):
        model.add_module(name, nn.Linear(6, 6))
    model[0].weight.data[0, 0] = math.inf
    run = watched(model, data())
    assert "<script" not in run._repr_html_()
    assert "&lt;script&gt;" in run._repr_html_()
    assert "\n [red] " in str(run)
    assert max(map(len, str(run).splitlines())) <= 80


def dots(run):
    """The hints of the chart by depth."""
    return re.findall(r"<title>([^<]*): ([^<]*)</title>", run._figures()[0].markup)


def test_a_layer_with_a_parametrised_weight_shows_its_own_result():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[2])
    assert dots(watched(model, data()))[2:] == [("2 (ParametrizedLinear)", f"{15**0.5:.3g}")]


def test_reused_modules_get_one_dot_each_and_curves_over_time():
    def steps(self, x):
        return sum(self.fire(self.weigh(x) + step / 50) for step in range(100))

    run = watched(Net(steps, weigh=nn.Linear(6, 4), fire=apply(gs.ops.spike_atan)), data())
    page = run._repr_html_()
    assert [name for name, _ in dots(run)] == ["weigh", "fire"]
    assert re.findall("<figcaption><b>(.+)</b>", page) == [
        *("weigh: mean output", "weigh: gradient norm", "fire: firing rate", "fire: gradient norm")
    ]
    heights = re.findall(r",([\d.]+)", re.findall('<polyline class="values" points="(.*)"', page)[1])
    # The rate only climbs, and so does the curve.
    assert (len(heights), heights) == (100, sorted(heights, key=float, reverse=True))
    assert re.search(r"<details open>\s*<summary><h2>Modules", page)
    assert re.search(r"<details>\s*<summary><h2>Hooks in order", page)


def test_a_scan_is_shown_step_by_step():
    @gs.scan
    def summed(x, total=gs.State(0.0)):
        return total + x, total + x

    layer = gs.torch.Layer(summed, axis=1)
    with gs.watch(layer) as run:
        layer(torch.ones(4, 3, requires_grad=True)).backward(torch.tensor([1.0, 2.0, 4.0]).expand(4, 3))
    assert (run.calls[0]._means, run.calls[0]._norms) == ([1, 2, 3], [2, 4, 8])
    curves = re.findall('<polyline class="\\w+" points="(.*)"', run._figures()[1].markup)
    assert [len(points.split()) for points in curves] == [3, 3]
