"""A small learned image codec in PyTorch, with its custom gradients written by hand.

The design follows Ballé et al., "Variational image compression with a scale hyperprior" (2018).
"""

import torch
from torch import nn


class _LowerBound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        ctx.save_for_backward(x, bound)
        return torch.maximum(x, bound)

    @staticmethod
    def backward(ctx, dy):
        x, bound = ctx.saved_tensors
        return dy * ((x >= bound) | (dy < 0)), None


class LowerBound(nn.Module):
    """Below the bound, only a gradient that would raise x passes."""

    def __init__(self, bound):
        super().__init__()
        self.register_buffer("bound", torch.tensor([bound]))

    def forward(self, x):
        return _LowerBound.apply(x, self.bound)


class GDN(nn.Module):
    def __init__(self, channels, inverse=False):
        super().__init__()
        self.inverse = inverse
        self.beta = nn.Parameter(torch.rand(channels) + 0.5)
        self.gamma = nn.Parameter(0.3 * torch.eye(channels) + 0.05 * torch.randn(channels, channels))
        self.beta_bound, self.gamma_bound = LowerBound(1e-3), LowerBound(1e-3)

    def forward(self, x):
        beta, gamma = self.beta_bound(self.beta), self.gamma_bound(self.gamma)
        norm = nn.functional.conv2d(x * x, gamma[:, :, None, None], beta).sqrt()
        return x * norm if self.inverse else x / norm


class Gaussian(nn.Module):
    """The mass of a centred normal distribution within 0.5 of y."""

    def __init__(self):
        super().__init__()
        self.scale_bound, self.likelihood_bound = LowerBound(0.11), LowerBound(1e-9)
        # Empty until `update`, as entropy coders' tables are.
        self.register_buffer("scale_table", torch.empty(0))

    def update(self):
        self.scale_table = torch.logspace(-1, 2, 64)

    def forward(self, y, scale):
        width = self.scale_bound(scale) * 2**0.5
        mass = torch.erfc((y.abs() - 0.5) / width) - torch.erfc((y.abs() + 0.5) / width)
        return self.likelihood_bound(mass / 2)


class Codec(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, channels, 5, stride=2, padding=2),
            GDN(channels),
            nn.Conv2d(channels, channels, 3, stride=2, padding=1),
            nn.BatchNorm2d(channels),
        )
        self.scales = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU(inplace=True))
        self.gaussian = Gaussian()
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(channels, channels, 4, stride=2, padding=1),
            GDN(channels, inverse=True),
            nn.ConvTranspose2d(channels, 3, 4, stride=2, padding=1),
        )

    def forward(self, x):
        y = self.encoder(x)
        rounded = y + (y.round() - y).detach()
        return {"image": self.decoder(rounded), "likelihood": self.gaussian(rounded, self.scales(y.abs()))}


def build():
    """The model, and a batch to record it on."""
    torch.manual_seed(0)
    model = Codec()
    model.gaussian.update()
    return model, torch.rand(2, 3, 16, 16)


if __name__ == "__main__":
    import sys

    import gradsmith as gs

    gs.record(*build()).save(sys.argv[1] if len(sys.argv) > 1 else "reference.safetensors")
