"""gradsmith layers under DDP, FSDP2 and DTensor, on the CPU. Each is compared with one process.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import gradsmith as gs


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 6),
        gs.torch.Layer(gs.ops.prelu, weight=gs.Param(0.25, shape=6, axis=1)),
        gs.torch.Layer(gs.ops.sign_ste),
        nn.Linear(6, 6),
        gs.torch.Layer(gs.ops.rbf),
        gs.torch.Layer(gs.ops.lower_bound, bound=gs.Buffer([0.5])),
    )


def gradients(model: nn.Module, batch: torch.Tensor) -> list[torch.Tensor]:
    (model(batch) - 0.7).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text)


def main(mesh: DeviceMesh) -> None:
    batch = torch.randn(8 * mesh.size(), 8, generator=torch.Generator().manual_seed(1))
    share = batch.chunk(mesh.size())[mesh.get_local_rank()]
    expected = gradients(make_model(), batch)

    torch.testing.assert_close(gradients(DistributedDataParallel(make_model()), share), expected)
    say("DDP gives the gradients of one process on the whole batch")

    sharded = gradients(fully_shard(make_model(), mesh=mesh), share)
    torch.testing.assert_close([gradient.full_tensor() for gradient in sharded], expected)
    say("FSDP2 gives the gradients of one process on the whole batch")

    x = distribute_tensor(batch, mesh, [Shard(0)]).requires_grad_()
    y = gs.ops.sign_ste(x)
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(x.grad.full_tensor(), (batch.abs() <= 1).float())
    say(f"A DTensor stays sharded: the result is {y.placements}, and the gradient {x.grad.placements}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    try:
        main(init_device_mesh("cpu", (dist.get_world_size(),)))
    finally:
        dist.destroy_process_group()
