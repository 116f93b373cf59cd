"""Trains a conv net with binary weights and activations, then times it beside a hand-written Function."""

import statistics
import time

import digits
import torch
from rich.progress import track
from torch import nn
from torch.nn import functional

import gradsmith as gs

EPOCHS, BATCH = 20, 64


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


def step(net, optimiser, images, labels):
    optimiser.zero_grad()
    functional.cross_entropy(net(images), labels, label_smoothing=0.1).backward()
    optimiser.step()


def train(images, labels):
    net, batches = make_net(sign), digits.batches(len(images), BATCH, EPOCHS)
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for batch in track(batches, description="Training"):
        step(net, optimiser, images[batch], labels[batch])
        schedule.step()
    return net.eval()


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
    print(f"{'':22}{'step time':>12}{'saved bytes':>14}")
    for name, net in nets.items():
        print(f"{name:22}{1e3 * statistics.median(times[name]):9.2f} ms{saved_bytes(net, images):14,}")


def main():
    images, labels, held_images, held_labels = map(torch.from_numpy, digits.load())
    print(sign.explain(images[:BATCH]), end="\n\n")
    net = train(images, labels)
    with torch.no_grad():
        right = (net(held_images).argmax(1) == held_labels).sum().item()
    print(f"Accuracy on {len(held_labels)} held-out digits: {right / len(held_labels):.1%}\n")
    compare(images[:BATCH].clone(), labels[:BATCH])


if __name__ == "__main__":
    main()
