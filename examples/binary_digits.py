"""Trains a conv net with binary weights and activations, then times it beside a hand-written Function."""

import statistics
import time

import digits
import torch
from torch import nn
from torch.nn import functional
from torch_training import BATCH, step, train_and_score

import gradsmith as gs


@gs.op
def sign(x, *, clip=1.0):
    return gs.where(x >= 0, 1, -1)


@sign.grad
def _(dy, x, *, clip):
    return gs.where(abs(x) <= clip, dy, 0)


class HandWrittenSign(torch.autograd.Function):
    """The same op, as one would write it without gradsmith."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.where(x >= 0, 1.0, -1.0)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return torch.where(x.abs() <= 1, dy, 0)


class BinaryBlock(nn.Module):
    """A convolution with binary weights, batch normalisation, and a binary activation."""

    def __init__(self, binarise, inputs, outputs, stride):
        super().__init__()
        self.binarise, self.stride = binarise, stride
        self.weight = nn.Parameter(torch.empty(outputs, inputs, 3, 3).uniform_(-0.1, 0.1))
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.binarise(
            self.norm(functional.conv2d(x, self.binarise(self.weight), None, self.stride, 1))
        )


def make_net(binarise):
    """As is usual in binary nets, the classifier at the end keeps real weights."""
    torch.manual_seed(0)
    blocks = [BinaryBlock(binarise, *sizes) for sizes in ((1, 64, 1), (64, 64, 2), (64, 64, 1))]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def saved_bytes(net, images):
    """What forward keeps for backward, each storage once."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        net(images)
    return sum(storages.values())


def compare(images, labels):
    nets = {"gradsmith": make_net(sign), "hand-written Function": make_net(HandWrittenSign.apply)}
    optimisers = {name: torch.optim.Adam(net.parameters()) for name, net in nets.items()}
    times = {name: [] for name in nets}
    for _ in range(40):
        for name, net in nets.items():
            start = time.perf_counter()
            step(net, optimisers[name], images, labels)
            times[name].append(time.perf_counter() - start)
    print(f"\n{'':22}{'step time':>12}{'saved bytes':>14}")
    for name, net in nets.items():
        print(f"{name:22}{1e3 * statistics.median(times[name]):9.2f} ms{saved_bytes(net, images):14,}")


def main():
    images, labels = (torch.from_numpy(array[:BATCH]) for array in digits.load()[:2])
    print(sign.explain(images), end="\n\n")
    train_and_score(make_net(sign), epochs=20, rate=3e-3)
    compare(images, labels)


if __name__ == "__main__":
    main()
