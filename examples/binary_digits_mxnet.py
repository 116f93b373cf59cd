"""Trains the binary conv net of binary_digits.py in MXNet, hybridized, with the very same op."""

import digits
import mxnet as mx
from mxnet import autograd, gluon

import gradsmith as gs

BATCH, EPOCHS, RATE = 64, 30, 3e-3


@gs.op
def sign(x, *, clip=1.0):
    return gs.where(x >= 0, 1, -1)


@sign.grad
def _(dy, x, *, clip):
    return gs.where(abs(x) <= clip, dy, 0)


class BinaryBlock(gluon.HybridBlock):
    """A convolution with binary weights, batch normalisation, and a binary activation."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.settings = {"kernel": (3, 3), "stride": (stride, stride), "pad": (1, 1), "num_filter": outputs}
        with self.name_scope():
            self.weight = self.params.get("weight", shape=(outputs, inputs, 3, 3), init=mx.init.Uniform(0.1))
            self.norm = gluon.nn.BatchNorm()
            self.activation = gs.mxnet.Layer(sign)

    def hybrid_forward(self, F, x, weight):
        return self.activation(self.norm(F.Convolution(x, sign(weight), no_bias=True, **self.settings)))


def make_net():
    """As is usual in binary nets, the classifier at the end keeps real weights."""
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(*(BinaryBlock(*sizes) for sizes in ((1, 64, 1), (64, 64, 2), (64, 64, 1))), gluon.nn.Dense(10))
    net.initialize(mx.init.Uniform(1 / 32))
    net.hybridize(static_alloc=True)
    return net


def main():
    images, labels, held_images, held_labels = digits.load()
    net, loss = make_net(), gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=False)
    batches = digits.batches(len(images), BATCH, EPOCHS)
    schedule = mx.lr_scheduler.CosineScheduler(len(batches), RATE, warmup_steps=len(batches) * 3 // 10)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": RATE, "lr_scheduler": schedule})
    for batch in batches:
        smoothed = mx.nd.one_hot(mx.nd.array(labels[batch]), 10, on_value=0.91, off_value=0.01)
        with autograd.record():
            losses = loss(net(mx.nd.array(images[batch])), smoothed)
        losses.backward()
        trainer.step(BATCH)
    accuracy = (net(mx.nd.array(held_images)).asnumpy().argmax(1) == held_labels).mean()
    print(f"Accuracy on {len(held_labels)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
