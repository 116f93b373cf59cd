"""The codec of reference.py, ported to MindSpore. gradsmith supplies the lower bound and the rounding."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import gradsmith as gs


def lower_bound(bound):
    return gs.mindspore.Layer(gs.ops.lower_bound, bound=gs.Buffer([bound]))


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, pad_mode="pad", padding=size // 2, has_bias=True)


def deconv(inputs, outputs):
    return nn.Conv2dTranspose(inputs, outputs, 4, 2, pad_mode="pad", padding=1, has_bias=True)


class GDN(nn.Cell):
    def __init__(self, channels, inverse=False):
        super().__init__()
        self.inverse = inverse
        self.beta = ms.Parameter(np.ones(channels, np.float32), "beta")
        self.gamma = ms.Parameter(0.3 * np.eye(channels, dtype=np.float32), "gamma")
        self.beta_bound, self.gamma_bound = lower_bound(1e-3), lower_bound(1e-3)

    def construct(self, x):
        norm = ops.sqrt(self.pool(x * x, self.beta_bound(self.beta), self.gamma_bound(self.gamma)))
        return x * norm if self.inverse else x / norm

    def pool(self, squares, beta, gamma):
        return ops.conv2d(squares, gamma.reshape(*gamma.shape, 1, 1), beta)


class Gaussian(nn.Cell):
    def __init__(self):
        super().__init__()
        self.scale_bound, self.likelihood_bound = lower_bound(0.11), lower_bound(1e-9)
        self.register_buffer("scale_table", ms.Tensor(np.empty(0, np.float32)))

    def construct(self, y, scale):
        width = self.scale_bound(scale) * 2**0.5
        mass = ops.erfc((y.abs() - 0.5) / width) - ops.erfc((y.abs() + 0.5) / width)
        return self.likelihood_bound(mass / 2)


class Codec(nn.Cell):
    def __init__(self, channels=8):
        super().__init__()
        self.encoder = nn.SequentialCell(
            conv(3, channels, 5, stride=2),
            GDN(channels),
            conv(channels, channels, 3, stride=2),
            nn.BatchNorm2d(channels),
        )
        self.scales = nn.SequentialCell(conv(channels, channels, 3), nn.ReLU())
        self.gaussian = Gaussian()
        self.decoder = nn.SequentialCell(
            deconv(channels, channels), GDN(channels, inverse=True), deconv(channels, 3)
        )

    def construct(self, x):
        y = self.encoder(x)
        rounded = self.quantise(y)
        return {"image": self.decoder(rounded), "likelihood": self.gaussian(rounded, self.scales(y.abs()))}

    def quantise(self, y):
        return gs.ops.round_ste(y)


def build():
    return Codec()
