"""Trains a snnTorch net on the digits, with a gradsmith spike as its `spike_grad`. It needs snnTorch."""

import snntorch
import torch
from torch import nn
from torch_training import train_and_score

import gradsmith as gs

STEPS = 8


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(64, 256), nn.Linear(256, 10)
        self.neurons = snntorch.Leaky(beta=0.9, spike_grad=gs.ops.spike_atan)

    def forward(self, images):
        current = self.into(images.flatten(1))
        potential, count = torch.zeros_like(current), 0
        for _ in range(STEPS):
            spikes, potential = self.neurons(current, potential)
            count = count + spikes
        return self.out(count / STEPS)


def main():
    torch.manual_seed(0)
    train_and_score(SpikingNet(), epochs=20, rate=1e-2)


if __name__ == "__main__":
    main()
