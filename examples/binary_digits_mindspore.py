"""Trains the binary conv net of binary_digits.py in MindSpore, with the same op, as one compiled step."""

import digits
import mindspore as ms
import numpy as np
from mindspore import nn, ops
from rich.progress import track

import gradsmith as gs

EPOCHS, BATCH = 20, 64


@gs.op
def sign(x, *, clip=1.0):
    return gs.where(x >= 0, 1, -1)


@sign.grad
def _(dy, x, *, clip):
    return gs.where(abs(x) <= clip, dy, 0)


def patches(size, stride):
    """A matrix that picks the 3x3 patches of a flattened square image, with zeros beyond its edges."""
    pixels = np.pad(np.arange(size * size).reshape(size, size), 1, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3))[::stride, ::stride]
    return ms.Tensor((windows.reshape(-1, 1) == np.arange(size * size)).astype(np.float32))


class BinaryBlock(nn.Cell):
    """A convolution with binary weights, batch normalisation, and a binary activation.

    Data is (batch, pixels, channels). The convolution is two matrix products, because the gradient of
    `ops.Conv2D` in MindSpore 2.10 is very slow on the CPU.
    """

    def __init__(self, inputs, outputs, size, stride):
        super().__init__()
        self.patches = patches(size, stride)
        self.weight = ms.Parameter(ms.Tensor(np.random.uniform(-0.1, 0.1, (9 * inputs, outputs)), ms.float32))
        self.norm = nn.BatchNorm1d(outputs)
        self.activation = gs.mindspore.Layer(sign)

    def construct(self, x):
        rows = ops.matmul(self.patches, x).reshape(-1, self.weight.shape[0])
        y = self.activation(self.norm(ops.matmul(rows, sign(self.weight))))
        return y.reshape(x.shape[0], -1, y.shape[1])


def make_net():
    """As is usual in binary nets, the classifier at the end keeps real weights."""
    ms.set_seed(0)
    blocks = [BinaryBlock(*sizes) for sizes in ((1, 64, 8, 1), (64, 64, 8, 2), (64, 64, 4, 1))]
    return nn.SequentialCell([*blocks, nn.Flatten(), nn.Dense(64 * 4 * 4, 10)])


def one_cycle(peak, steps):
    """The learning rate of each step: up for 30% of them, then down, along half cosines."""
    phase = np.interp(np.arange(steps), [0, 0.3 * steps, steps], [0.4, np.pi, 2 * np.pi])
    return (peak * (1 - np.cos(phase)) / 2).tolist()


def train(images, labels):
    net, batches = make_net().set_train(), digits.batches(len(images), BATCH, EPOCHS)
    optimiser = nn.Adam(net.trainable_params(), one_cycle(3e-3, len(batches)))

    def loss(images, labels):
        return ops.cross_entropy(net(images), labels, label_smoothing=0.1)

    @ms.jit
    def step(images, labels):
        value, gradients = ms.value_and_grad(loss, None, optimiser.parameters)(images, labels)
        optimiser(gradients)
        return value

    for batch in track(batches, description="Training"):
        step(ms.Tensor(images[batch]), ms.Tensor(labels[batch], ms.int32))
    return net.set_train(False)


def main():
    images, labels, held_images, held_labels = digits.load()
    images, held_images = images.reshape(-1, 64, 1), held_images.reshape(-1, 64, 1)
    print(sign.explain(ms.Tensor(images[:BATCH])), end="\n\n")
    net = train(images, labels)
    right = (net(ms.Tensor(held_images)).asnumpy().argmax(1) == held_labels).sum()
    print(f"Accuracy on {len(held_labels)} held-out digits: {right / len(held_labels):.1%}")


if __name__ == "__main__":
    main()
