"""Trains a conv net with 4-bit weights and activations on the digits. Each channel learns its step size."""

import math

import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch_training import train_and_score

import gradsmith as gs


def block(inputs, outputs, stride):
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    start = 2 * conv.weight.detach().abs().mean((1, 2, 3)) / math.sqrt(7)
    weights = gs.torch.Layer(gs.ops.lsq, scale=gs.Param(start, axis=0), qmin=-8, qmax=7)
    register_parametrization(conv, "weight", weights)
    # A range that starts at 0 is also the ReLU.
    activations = gs.torch.Layer(gs.ops.lsq, scale=gs.Param(0.25, shape=outputs, axis=1), qmin=0, qmax=15)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activations)


def main():
    torch.manual_seed(0)
    net = nn.Sequential(block(1, 16, 1), block(16, 32, 2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    train_and_score(net, epochs=10, rate=3e-3)
    scale = net[1][2].scale
    print(f"The last step sizes began at 0.25, and now run from {scale.min():.3f} to {scale.max():.3f}")


if __name__ == "__main__":
    main()
