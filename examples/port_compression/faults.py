"""Plants the usual porting mistakes in port.py, one at a time, and shows `gs.diff` pin each to its layer.

gradsmith record examples/port_compression/reference.py:build -o reference.safetensors
python -m examples.port_compression.faults reference.safetensors
"""

import sys

import mindspore as ms
from mindspore import nn, ops

import gradsmith as gs
from examples.port_compression import port


class Rule(nn.Cell):
    def construct(self, x, bound):
        return ops.maximum(x, bound)

    def bprop(self, x, bound, out, dout):
        return dout * ops.logical_or(x >= bound, dout < 0).astype(x.dtype), ops.zeros_like(bound)


class RuleThatReadsOut(Rule):
    def bprop(self, x, bound, out, dout):
        return out * ops.logical_or(x >= bound, out < 0).astype(x.dtype), ops.zeros_like(bound)


class LowerBound(nn.Cell):
    """Written by hand. `rule` is a Cell, or by mistake a function."""

    def __init__(self, rule, bound=0.11):
        super().__init__()
        self.rule = rule
        self.register_buffer("bound", ms.Tensor([bound], ms.float32), persistent=False)

    def construct(self, x):
        return self.rule(x, self.bound)


def bprop_reads_out(model):
    model.gaussian.scale_bound = LowerBound(RuleThatReadsOut())


def construct_skips_bprop(model):
    model.gaussian.scale_bound = LowerBound(Rule().construct)


def gdn_drops_its_bias(model):
    model.decoder[1].pool = lambda squares, beta, gamma: ops.conv2d(
        squares, gamma.reshape(*gamma.shape, 1, 1)
    )


def convolution_drops_its_bias(model):
    # MindSpore's default. The reference's bias is still zero, so the values agree.
    model.hyper_encoder[0] = nn.Conv2d(8, 8, 3, 2, pad_mode="pad", padding=1)


def another_padding(model):
    # MindSpore's default, "same", gives the right shape, and pads only one side when the stride is 2.
    model.encoder[2] = nn.Conv2d(8, 8, 3, 2, has_bias=True)


def another_epsilon(model):
    model.encoder[3] = nn.BatchNorm2d(8, eps=1e-3)


def torchs_momentum(model):
    # MindSpore's equal of torch's 0.1 is 0.9.
    model.encoder[3] = nn.BatchNorm2d(8, momentum=0.1)


def another_slope(model):
    # MindSpore's default is 0.2, and torch's 0.01.
    model.hyper_encoder[1] = nn.LeakyReLU()


def noise_from_zero_to_one(model):
    model.bottleneck.quantise = lambda z: z + ops.rand_like(z)


def rounding_in_training(model):
    model.gaussian.quantise = gs.ops.round_ste


def noise_that_raises(model):
    # The bounds have to be tensors.
    model.bottleneck.quantise = lambda z: z + ops.uniform(z.shape, -0.5, 0.5)


def another_bound(model):
    # No checkpoint holds this buffer, so nothing would ever mend it.
    model.gaussian.scale_bound = port.lower_bound(5.0)


def maximum_for_a_bound(model):
    # Most of gamma starts exactly on the bound, where only the gradients differ.
    model.encoder[1].gamma_bound = LowerBound(ops.maximum, 1e-3)


def results_in_another_order(model):
    class Rotated(port.GaussianConditional):
        def construct(self, y, scale):
            y, likelihood, bits = super().construct(y, scale)
            return bits, y, likelihood

    model.gaussian = Rotated()


# Each fault, and the layer that it belongs to.
FAULTS = {
    bprop_reads_out: "gaussian.scale_bound",
    construct_skips_bprop: "gaussian.scale_bound",
    gdn_drops_its_bias: "decoder.1",
    convolution_drops_its_bias: "hyper_encoder.0",
    another_padding: "encoder.2",
    another_epsilon: "encoder.3",
    torchs_momentum: "encoder.3",
    another_slope: "hyper_encoder.1",
    noise_from_zero_to_one: "bottleneck",
    rounding_in_training: "gaussian",
    noise_that_raises: "bottleneck",
    another_bound: "gaussian.scale_bound",
    maximum_for_a_bound: "encoder.1.gamma_bound",
    results_in_another_order: "gaussian",
}


def planted(fault):
    model = port.build()
    fault(model)
    return model


def main(path):
    gs.diff(path, port.build()).assert_ok(strict=True)
    print("The faithful port is clean.")
    for fault, layer in FAULTS.items():
        report = gs.diff(path, planted(fault))
        error = next(finding for finding in report.findings if finding.severity == "error")
        assert report.first == layer
        print(f"\n{fault.__name__}: {error.code} at {error.where}\n  {error.message}\n  {error.fix}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "reference.safetensors")
