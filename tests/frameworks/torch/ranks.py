"""What each of two processes checks for test_distributed.py. Each check prints its name when it passes."""

import runpy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradsmith as gs
from tests.frameworks.coupled import leaky
from tests.frameworks.torch.cases import CASES, CHANNEL, WEIGHT, Together, data, upstream, weight_gradient
from tests.frameworks.torch.coupled import subjects
from tests.processes import ROOT


def the_example(mesh):
    runpy.run_path(str(ROOT / "examples" / "distributed.py"))["main"](mesh)


def data_parallel(mesh):
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        model = Together()
        whole = model.data(4)
        x, dy = (tensor.chunk(2, 1)[dist.get_rank()] for tensor in (whole, upstream(whole)))
        y = (wrapped := wrap(model))(x.requires_grad_())
        y.backward(dy)
        model.check(x, y, dy, x.grad)
        (gradient,) = (weight.grad for weight in wrapped.parameters())
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        row = CASES.index(CHANNEL)
        assert_close(gradient * 2, weight_gradient(whole[row], upstream(whole)[row]))


def sharded_inputs_stay_sharded(mesh):
    whole = data(4)
    for case in CASES:
        # Three channels split unevenly.
        for placement in (Shard(0), Shard(1)):
            layer = distribute_module(case.layer(), mesh)
            x, dy = (distribute_tensor(tensor, mesh, [placement]) for tensor in (whole, upstream(whole)))
            with CommDebugMode() as communication:
                y = layer.forward(x.requires_grad_())
                (dx,) = torch.autograd.grad(y, x, dy, retain_graph=True)
            assert communication.get_total_counts() == 0 or (case is CHANNEL and placement == Shard(1))
            assert y.placements == dx.placements == (placement,)
            case.check(whole, y.full_tensor(), upstream(whole), dx.full_tensor())
            if case is CHANNEL:
                y.backward(dy)
                assert_close(layer.weight.grad.full_tensor(), weight_gradient(whole, upstream(whole)))


def partial_sums_are_added_first(mesh):
    def split(whole):
        # The two parts have opposite signs, whatever the sign of their sum.
        return DTensor.from_local(whole / 2 + (4 if dist.get_rank() else -4), mesh, [Partial()])

    whole = data()
    for case in CASES:
        torch.manual_seed(0)
        x = split(whole).requires_grad_()
        y = distribute_module(case.layer(), mesh)(x)
        (dx,) = torch.autograd.grad(y, x, split(upstream(whole)))
        case.check(whole, y.full_tensor(), upstream(whole), dx.full_tensor())
    assert_close(gs.op(lambda x: x + 1)(split(whole)).full_tensor(), whole + 1)


def a_nested_rule_sees_the_sum_over_all_ranks(mesh):
    w = distribute_tensor(torch.tensor([0.05]), mesh, [Replicate()]).requires_grad_()
    v = distribute_tensor(torch.tensor([1.0, -3]), mesh, [Shard(0)])
    gs.op(lambda w, v: gs.ops.lower_bound(w, 0.11) * v)(w, v).sum().backward()
    assert w.grad.full_tensor().tolist() == [-2]


def constants_are_sharded_too(mesh):
    x = distribute_tensor(data(), mesh, [Shard(0)]).requires_grad_()
    y = gs.op(lambda x: 2).with_grad(lambda dy, x: 3)(x)
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.placements == dx.placements == (Shard(0),)
    assert_close((y.full_tensor(), dx.full_tensor()), (torch.full(x.shape, 2.0), torch.full(x.shape, 3.0)))


def a_sharded_layer_is_initialised_from_the_meta_device(mesh):
    with torch.device("meta"):
        layers = [CHANNEL.layer(), gs.torch.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=3, axis=1))]
    for layer, expected in zip(layers, (WEIGHT, [0.25] * 3), strict=True):
        fully_shard(layer, mesh=mesh).to_empty(device="cpu").reset_parameters()
        assert layer.weight.full_tensor().tolist() == expected


def coupled_ops_are_data_parallel(mesh):
    whole, weight = subjects.inputs(4, 3, 5)
    layer = gs.torch.Layer(leaky, w=gs.Param(weight.detach().numpy(), axis=-1, dtype="float64"))
    wrapped = DistributedDataParallel(layer)
    (wrapped(whole.chunk(2)[dist.get_rank()]) ** 2).sum().backward()
    (expected,) = torch.autograd.grad((subjects.leaky_in_torch(whole, weight)[0] ** 2).sum(), weight)
    assert_close(layer.w.grad * 2, expected)


def coupled_ops_give_the_unsharded_answer(mesh):
    """Each axis in turn is split, some unevenly and through the middle of a group."""
    whole, weight = subjects.inputs(4, 3, 5)
    for subject in subjects.SUBJECTS:
        expected = subjects.step(subject.theirs, whole, weight)
        for axis in range(3):
            x = distribute_tensor(whole.detach(), mesh, [Shard(axis)]).requires_grad_()
            w = distribute_tensor(weight.detach(), mesh, [Replicate()]).requires_grad_()
            assert_close([one.full_tensor() for one in subjects.step(subject.ours, x, w)], expected)


CHECKS = (
    coupled_ops_are_data_parallel,
    coupled_ops_give_the_unsharded_answer,
    the_example,
    data_parallel,
    sharded_inputs_stay_sharded,
    partial_sums_are_added_first,
    a_nested_rule_sees_the_sum_over_all_ranks,
    constants_are_sharded_too,
    a_sharded_layer_is_initialised_from_the_meta_device,
)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    cpus = init_device_mesh("cpu", (2,))
    for check in CHECKS:
        check(cpus)
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed:", check.__name__, flush=True)
    dist.destroy_process_group()
