"""The codec of reference.py, ported to MindSpore. gradsmith supplies the lower bound and the noise."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import gradsmith as gs


def lower_bound(bound):
    return gs.mindspore.Layer(gs.ops.lower_bound, bound=gs.Buffer([bound], persistent=False))


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, pad_mode="pad", padding=size // 2, has_bias=True)


def deconv(inputs, outputs):
    return nn.Conv2dTranspose(inputs, outputs, 4, 2, pad_mode="pad", padding=1, has_bias=True)


class GDN(nn.Cell):
    def __init__(self, channels, inverse=False):
        super().__init__()
        self.inverse = inverse
        self.beta = ms.Parameter(np.ones(channels, np.float32), "beta")
        self.gamma = ms.Parameter((0.3 * np.eye(channels, dtype=np.float32)).clip(1e-3), "gamma")
        self.beta_bound, self.gamma_bound = lower_bound(1e-3), lower_bound(1e-3)

    def construct(self, x):
        norm = ops.sqrt(self.pool(x * x, self.beta_bound(self.beta), self.gamma_bound(self.gamma)))
        return x * norm if self.inverse else x / norm

    def pool(self, squares, beta, gamma):
        return ops.conv2d(squares, gamma.reshape(*gamma.shape, 1, 1), beta)


def per_channel(channels, width, value, name):
    return ms.Parameter(np.full((channels, 1, 1, width), value, np.float32), name)


@gs.op
def add_noise(y):
    return y + (gs.uniform() - 0.5)


class Quantising(nn.Cell):
    def quantise(self, y):
        return add_noise(y) if self.training else ops.round(y)


class EntropyBottleneck(Quantising):
    def __init__(self, channels, width=3):
        super().__init__()
        self.inner = per_channel(channels, width, -1, "inner")
        self.shift = per_channel(channels, width, 0, "shift")
        self.bend = per_channel(channels, width, 0, "bend")
        self.outer = per_channel(channels, width, -1, "outer")
        self.likelihood_bound = lower_bound(1e-9)

    def cumulative(self, z):
        return ops.sigmoid(rising(z.expand_dims(-1), self.inner, self.shift, self.bend, self.outer).sum(-1))

    def construct(self, z):
        z = self.quantise(z)
        likelihood = self.likelihood_bound(self.cumulative(z + 0.5) - self.cumulative(z - 0.5))
        return z, likelihood, -ops.log2(likelihood)


@gs.op
def rising(z, inner, shift, bend, outer):
    """One fused op, and more accurate than MindSpore's own float32 tanh on the CPU."""
    hidden = z * gs.softplus(inner) + shift
    return (hidden + gs.tanh(bend) * gs.tanh(hidden)) * gs.softplus(outer)


class GaussianConditional(Quantising):
    def __init__(self):
        super().__init__()
        self.scale_bound, self.likelihood_bound = lower_bound(0.11), lower_bound(1e-9)

    def construct(self, y, scale):
        y, width = self.quantise(y), self.scale_bound(scale) * 2**0.5
        mass = ops.erfc((y.abs() - 0.5) / width) - ops.erfc((y.abs() + 0.5) / width)
        likelihood = self.likelihood_bound(mass / 2)
        return y, likelihood, -ops.log2(likelihood)


class Codec(nn.Cell):
    def __init__(self, channels=8):
        super().__init__()
        self.encoder = nn.SequentialCell(
            conv(3, channels, 5, stride=2),
            GDN(channels),
            conv(channels, channels, 3, stride=2),
            nn.BatchNorm2d(channels),
        )
        self.hyper_encoder = nn.SequentialCell(conv(channels, channels, 3, stride=2), nn.LeakyReLU(0.01))
        self.bottleneck = EntropyBottleneck(channels)
        self.hyper_decoder = nn.SequentialCell(deconv(channels, channels), nn.ReLU())
        self.gaussian = GaussianConditional()
        self.decoder = nn.SequentialCell(
            deconv(channels, channels), GDN(channels, inverse=True), deconv(channels, 3)
        )

    def construct(self, x):
        y = self.encoder(x)
        z, _, z_bits = self.bottleneck(self.hyper_encoder(y.abs()))
        y, _, y_bits = self.gaussian(y, self.hyper_decoder(z))
        return {"image": self.decoder(y), "bits": y_bits.sum() + z_bits.sum()}


def build():
    return Codec()


def loaded(path="codec.ckpt"):
    """The port as a user would get it: from its checkpoint, by MindSpore's own loader."""
    model = build()
    ms.load_param_into_net(model, ms.load_checkpoint(str(path)))
    return model
