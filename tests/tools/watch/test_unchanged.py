"""Watching a torch model changes nothing, and leaves nothing behind."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frameworks.torch.cases import needs_torchscript
from tests.processes import run_python
from tests.tools.watch.models import Net, apply, data, mlp, notes, only, problems, watched


def hooks_on(model):
    found = [
        key
        for module in model.modules()
        for key, value in vars(module).items()
        if ("hooks" in key and value) or key == "_call_impl"
    ]
    found += [one for one in model.parameters() if one._post_accumulate_grad_hooks or one._backward_hooks]
    return [*found, *(torch._C._autograd._top_saved_tensors_default_hooks(True) or ())]


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), layer, nn.Identity(), nn.Dropout(0.5))


def test_results_gradients_and_random_state_are_bit_identical():
    def train(context):
        model, x = transformer(), data(2, 5, 6, grad=True)
        with context(model):
            y = model(x)
            y.square().sum().backward()
        return [y, x.grad, torch.get_rng_state(), *(one.grad for one in model.parameters())]

    torch.testing.assert_close(train(gs.watch), train(contextlib.nullcontext), rtol=0, atol=0)


def test_the_fused_path_of_a_transformer_stays_on():
    model, x = transformer().eval(), data(2, 5, 6)
    with torch.no_grad():
        plain = model(x)
        with gs.watch(model) as run:
            assert torch.equal(model(x), plain)
    assert [call.name for call in run.calls] == ["", "0", "1", "2", "3", "4"]


def test_arguments_stay_the_same_objects():
    batch, x = {"seen": []}, data(grad=True)
    model = apply(lambda batch, a, b: batch["seen"].append(a is b and a is x) or batch)
    with gs.watch(model):
        assert model(batch, x, x) is batch
    assert batch == {"seen": [True]}


def test_the_users_hooks_still_run():
    def train(context):
        model, log = mlp(), []
        model[1].register_forward_pre_hook(lambda module, args: log.append("pre") or (args[0] * 2,))
        model[1].register_forward_hook(lambda module, args, result: log.append("post") or result + 1)
        model[1].register_full_backward_hook(lambda module, dx, dy: log.append("backward") or (dx[0] * 3,))
        model[0].weight.register_post_accumulate_grad_hook(lambda leaf: log.append(leaf.grad.sum().item()))
        saving = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: log.append("pack") or tensor.detach().half(),
            lambda kept: log.append("unpack") or kept.float(),
        )
        with saving, context(model) as run:
            model(data()).sum().backward()
        return log, run

    log, run = train(gs.watch)
    assert log == train(contextlib.nullcontext)[0]
    assert {"pre", "post", "backward", "pack", "unpack"} < set(log)
    assert only(run, "0").saved_bytes == 5 * 6 * 2


def test_an_optimiser_in_a_hook_may_take_the_gradient_first():
    model = nn.Linear(6, 1, bias=False)
    model.weight.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
    assert watched(model, data()).findings == []


def test_the_check_for_in_place_changes_still_fires():
    model = nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True))
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*saved by `0`"):
        watched(model, data(grad=True))
    assert hooks_on(model) == []


def test_a_weight_whose_data_is_swapped_before_backward():
    model, x = nn.PReLU(init=0.25), -torch.ones(1).requires_grad_().detach()
    with gs.watch(model):
        y = model(x.requires_grad_())
        model.weight.data = torch.tensor([2.0])
        y.backward()
    assert x.grad == 2


def test_tensors_can_still_be_resized():
    model, x = apply(lambda x: x + 1), torch.ones(2)
    with gs.watch(model):
        model(x)
    assert x.resize_(1000).shape == (1000,)


@pytest.mark.parametrize("backward", [False, True])
def test_no_tensor_is_kept_alive(backward):
    model, alive = transformer(), []

    def note(tensor):
        alive.append(weakref.ref(tensor.untyped_storage()))

    def hook(module, args, result):
        note(result)
        result.register_hook(note)

    for layer in model:
        layer.register_forward_hook(hook)
    gc.disable()
    try:
        with gs.watch(model) as run:
            loss = model(data(2, 5, 6)).square().sum()
            if backward:
                loss.backward()
            del loss
            assert len(alive) >= 5
            assert [reference() for reference in alive] == [None] * len(alive)
    finally:
        gc.enable()
    assert run.calls


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_every_hook_is_gone_after_an_exception(failure):
    def fail(x):
        raise failure

    model = nn.Sequential(transformer(), nn.Sequential(apply(fail)))
    with pytest.raises(failure), gs.watch(model) as run:
        model(data(2, 5, 6))
    assert hooks_on(model) == []
    assert only(run, "1.0").outputs == {}


def test_a_graph_that_outlives_the_block_works_and_records_nothing():
    model = mlp()
    with gs.watch(model) as run:
        loss = model(data()).sum()
    events = run.events
    loss.backward()
    assert model[2].bias.grad.tolist() == [5, 5, 5]
    assert (run.events, hooks_on(model), notes(run)) == (events, [], [("unseen", "(model)")])


def test_a_copy_made_meanwhile_is_its_own_model():
    model, x = transformer().eval(), data(2, 5, 6)
    with gs.watch(model) as run:
        average = copy.deepcopy(model)
        nn.init.zeros_(average[2].norm2.weight)
        assert not average(x).any()
        with pytest.raises(gs.GradsmithError, match="state_dict"):
            pickle.dumps(model)
    assert run.calls == []
    assert pickle.loads(pickle.dumps(model))(x).any()


def test_two_runs_may_overlap():
    model = mlp()
    with gs.watch(model) as outer, gs.watch(model[1]) as inner:
        model(data()).sum().backward()
    assert only(outer, "1").input_grads == inner.calls[0].input_grads != {}
    assert only(outer, "1").saved_bytes == inner.calls[0].saved_bytes == 5 * 8 * 4


def test_compiled_models_run_eagerly_and_say_so():
    graphs = []
    model = torch.compile(mlp(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    model(data())
    run = watched(model, data())
    assert only(run, "_orig_mod.1").blocked > 0
    assert notes(run) == [("compiled", "(model)")]
    model(data())
    assert len(graphs) == 1
    model = mlp()
    model.compile(backend="eager")
    assert len(watched(model, data()).calls) == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@needs_torchscript
def test_a_scripted_model_is_refused_and_a_scripted_part_is_one_call():
    with pytest.raises(gs.GradsmithError, match="scripted"):
        gs.watch(torch.jit.script(mlp()))
    run = watched(nn.Sequential(torch.jit.script(mlp()), nn.Tanh()), data())
    assert [call.name for call in run.calls] == ["", "0", "1"]
    assert (problems(run), notes(run)) == ([], [("compiled", "0")])


def test_a_report_is_never_silently_empty():
    model = nn.Linear(6, 1)
    with gs.watch(model) as run:
        model.forward(data()).sum().backward()
    assert problems(run) == [("unseen", "(model)")]


def test_torch_func_works_or_names_the_way_out():
    model = mlp()
    with gs.watch(model) as run:
        gradient = torch.func.grad(lambda x: model(x).sum())(data())
    assert gradient.any()
    assert ("unseen", "(model)") in notes(run)
    inside = Net(lambda self, x: torch.func.grad(lambda x: self.net(x).sum())(x), net=model)
    with pytest.raises(gs.GradsmithError, match="memory=False"):
        watched(inside, data())
    assert watched(inside, data(), memory=False).ok


def test_batched_gradients_pass_unread():
    model = nn.Sequential(mlp(lambda: nn.ReLU(inplace=True)), apply(lambda x: x * x))
    plain = torch.autograd.functional.jacobian(model, data(2, 2, 6), vectorize=True)
    with gs.watch(model) as run:
        assert torch.equal(torch.autograd.functional.jacobian(model, data(2, 2, 6), vectorize=True), plain)
    assert run.findings == []


def test_under_ddp_a_rank_watches_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        run = watched(nn.parallel.DistributedDataParallel(mlp()), data())
    finally:
        torch.distributed.destroy_process_group()
    assert run.parameters["module.2.bias"].grad.mean == 5
    assert run.findings == []


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "needs a torch Module or a MindSpore Cell"),
        (nn.ReLU, {}, "the class `ReLU`"),
        (torch.ones(1), {}, "got a `Tensor`"),
        (nn.ReLU(), {"every": 0}, "whole number"),
        (nn.ReLU(), {"every": 1.5}, "whole number"),
        (nn.ReLU(), {"scaler": 1024}, "no loss scale"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.watch(model, **options)


def test_a_deep_graph_is_freed_without_a_crash():
    """On a small stack, so that a few thousand rounds stand for any number."""
    printed = run_python("""
        import threading
        import torch
        from tests.tools.watch.models import Net, watched

        def rounds(self, x):
            for _ in range(self.count):
                x = x + 0.01 * self.inner(x).tanh()
            return x

        def work():
            for count, inner in ((20_000, torch.neg), (2_500, torch.nn.Linear(2, 2))):
                model = Net(rounds, count=count, inner=inner)
                assert watched(model, torch.ones(2, requires_grad=True)).calls[0].input_grads
                print("freed")

        threading.stack_size(512 * 1024)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """)
    assert printed.count("freed") == 2
