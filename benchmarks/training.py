"""A whole training step of a conv + BatchNorm net, with `sign_ste` and its alternatives as the activation."""

import torch
from torch import nn

from benchmarks import timing
from benchmarks.cases import assert_fused, reuse_memory
from benchmarks.hand_written import ORDINARY, as_function
from gradsmith import ops

BATCH, WIDTH, SIDE, DEPTH = 32, 32, 32, 4


class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.activation = activation
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH))
            for inputs in (3, *[WIDTH] * (DEPTH - 1))
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        for block in self.blocks:
            x = self.activation(block(x))
        return self.head(x.mean((2, 3)))


def stepper(net, images, labels):
    # A rate of 0 keeps every step's work the same.
    optimiser = torch.optim.SGD(net.parameters(), 0.0)

    def step():
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()

    return step


def saved_bytes(net, images):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        net(images)
    return sum(storages.values())


def main():
    reuse_memory()
    images, labels = torch.randn(BATCH, 3, SIDE, SIDE), torch.randint(10, (BATCH,))
    ordinary = as_function(ORDINARY["sign_ste"])
    nets = {"gradsmith": Net(ops.sign_ste), "relu": Net(torch.relu), "ordinary Function": Net(ordinary)}
    timing.assert_agree({name: [nets[name](images).detach()] for name in ("gradsmith", "ordinary Function")})
    assert_fused(stepper(nets["gradsmith"], images, labels))
    nets["ordinary Function, whole model compiled"] = torch.compile(Net(ordinary))
    nets["gradsmith, whole model compiled"] = torch.compile(Net(ops.sign_ste))
    timings = timing.measure({name: stepper(net, images, labels) for name, net in nets.items()}, rounds=31)
    ours = timings["gradsmith"].median
    rows = [
        [name, timings[name], f"{timings[name].median / ours:.2f}", f"{saved_bytes(net, images):,}"]
        for name, net in nets.items()
    ]
    timing.show("One training step", ["activation", "time", "over gradsmith's", "saved bytes"], rows)


if __name__ == "__main__":
    main()
