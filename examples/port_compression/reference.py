"""A small hyperprior image codec in PyTorch, with its custom gradients written by hand.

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
        self.register_buffer("bound", torch.tensor([bound]), persistent=False)

    def forward(self, x):
        return _LowerBound.apply(x, self.bound)


class GDN(nn.Module):
    def __init__(self, channels, inverse=False):
        super().__init__()
        self.inverse = inverse
        self.beta = nn.Parameter(torch.rand(channels) + 0.5)
        self.gamma = nn.Parameter((0.3 * torch.eye(channels)).clamp(min=1e-3))
        self.beta_bound, self.gamma_bound = LowerBound(1e-3), LowerBound(1e-3)

    def forward(self, x):
        beta, gamma = self.beta_bound(self.beta), self.gamma_bound(self.gamma)
        norm = nn.functional.conv2d(x * x, gamma[:, :, None, None], beta).sqrt()
        return x * norm if self.inverse else x / norm


def quantise(y, training):
    """Training adds noise as wide as a step, which has a gradient. Rounding is for the real thing."""
    return y + torch.empty_like(y).uniform_(-0.5, 0.5) if training else y.round()


class EntropyBottleneck(nn.Module):
    """A learned density for each channel. Its cumulative distribution is a small network that only rises."""

    def __init__(self, channels, width=3):
        super().__init__()
        self.inner = nn.Parameter(torch.full((channels, 1, 1, width), -1.0))
        self.shift = nn.Parameter(torch.rand(channels, 1, 1, width) - 0.5)
        self.bend = nn.Parameter(torch.zeros(channels, 1, 1, width))
        self.outer = nn.Parameter(torch.full((channels, 1, 1, width), -1.0))
        self.likelihood_bound = LowerBound(1e-9)

    def cumulative(self, z):
        hidden = z[..., None] * nn.functional.softplus(self.inner) + self.shift
        hidden = hidden + self.bend.tanh() * hidden.tanh()
        return (hidden * nn.functional.softplus(self.outer)).sum(-1).sigmoid()

    def forward(self, z):
        z = quantise(z, self.training)
        likelihood = self.likelihood_bound(self.cumulative(z + 0.5) - self.cumulative(z - 0.5))
        return z, likelihood, -likelihood.log2()


class GaussianConditional(nn.Module):
    """The mass of a centred normal distribution within 0.5 of y."""

    def __init__(self):
        super().__init__()
        self.scale_bound, self.likelihood_bound = LowerBound(0.11), LowerBound(1e-9)

    def forward(self, y, scale):
        y, width = quantise(y, self.training), self.scale_bound(scale) * 2**0.5
        mass = torch.erfc((y.abs() - 0.5) / width) - torch.erfc((y.abs() + 0.5) / width)
        likelihood = self.likelihood_bound(mass / 2)
        return y, likelihood, -likelihood.log2()


class Codec(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, channels, 5, stride=2, padding=2),
            GDN(channels),
            nn.Conv2d(channels, channels, 3, stride=2, padding=1),
            nn.BatchNorm2d(channels),
        )
        self.hyper_encoder = nn.Sequential(nn.Conv2d(channels, channels, 3, 2, padding=1), nn.LeakyReLU())
        self.bottleneck = EntropyBottleneck(channels)
        self.hyper_decoder = nn.Sequential(
            nn.ConvTranspose2d(channels, channels, 4, stride=2, padding=1), nn.ReLU(inplace=True)
        )
        self.gaussian = GaussianConditional()
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(channels, channels, 4, stride=2, padding=1),
            GDN(channels, inverse=True),
            nn.ConvTranspose2d(channels, 3, 4, stride=2, padding=1),
        )
        nn.init.zeros_(self.hyper_encoder[0].bias)
        self.hyper_decoder[0].bias.data = torch.linspace(0, 2, channels)

    def forward(self, x):
        y = self.encoder(x)
        z, _, z_bits = self.bottleneck(self.hyper_encoder(y.abs()))
        y, _, y_bits = self.gaussian(y, self.hyper_decoder(z))
        return {"image": self.decoder(y), "bits": y_bits.sum() + z_bits.sum()}


def build():
    """The model, in training mode, and the arguments to record it on."""
    torch.manual_seed(0)
    return Codec(), (torch.rand(2, 3, 16, 16),)
