"""Trains a spiking net on the digits with a neuron of its own, whose decay and threshold are learned."""

import timeit

import digits
import torch
from torch import nn
from torch_training import BATCH, step, train_and_score

import gradsmith as gs

STEPS, WIDTH = 32, 128


@gs.scan
def tiring_neuron(x, leak, threshold, v=gs.State(0.0), fatigue=gs.State(0.0)):
    """Each spike raises the threshold for a while. The sigmoid keeps the decay between 0 and 1."""
    h = gs.sigmoid(leak) * v + x
    spike = gs.ops.spike_atan(h - threshold - fatigue)
    return spike, h * (1 - spike), 0.8 * fatigue + 0.2 * spike


def plain_loop(currents, leak, threshold):
    """The same neuron in torch's own operators."""
    decay, v, fatigue, spikes = leak.sigmoid(), 0.0, 0.0, []
    for x in currents.unbind():
        h = decay * v + x
        excess = h - threshold - fatigue
        soft = torch.atan(torch.pi * excess) / torch.pi
        spike = (excess > 0).float() + (soft - soft.detach())
        v, fatigue = h * (1 - spike), 0.8 * fatigue + 0.2 * spike
        spikes.append(spike)
    return torch.stack(spikes)


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(64, WIDTH), nn.Linear(WIDTH, 10)
        per_neuron = {"shape": WIDTH, "axis": -1}
        self.neurons = gs.torch.Layer(
            tiring_neuron, leak=gs.Param(1.0, **per_neuron), threshold=gs.Param(1.0, **per_neuron)
        )
        self.is_fused = True

    def forward(self, images):
        currents = self.into(images.flatten(1)).repeat(STEPS, 1, 1)
        if self.is_fused:
            spikes = self.neurons(currents)
        else:
            spikes = plain_loop(currents, self.neurons.leak, self.neurons.threshold)
        return self.out(spikes.mean(0) * 4)


def step_time(net):
    images, labels = (torch.from_numpy(array[:BATCH]) for array in digits.load()[:2])
    optimiser = torch.optim.SGD(net.parameters(), lr=0)
    return min(timeit.repeat(lambda: step(net, optimiser, images, labels), number=1, repeat=10))


def main():
    torch.manual_seed(0)
    net = SpikingNet()
    train_and_score(net, epochs=15, rate=1e-2)
    decay, threshold = net.neurons.leak.detach().sigmoid(), net.neurons.threshold.detach()
    print(f"Decays range from {decay.min():.2f} to {decay.max():.2f}.")
    print(f"Thresholds range from {threshold.min():.2f} to {threshold.max():.2f}.")
    for net.is_fused, label in ((True, "gs.scan"), (False, "a plain torch loop")):
        print(f"A training step with {label}: {step_time(net) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
