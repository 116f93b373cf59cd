"""Plants the usual porting mistakes in port.py, one at a time, and shows `gs.diff` pin each to its layer.

python examples/port_compression/reference.py reference.safetensors
gradsmith diff reference.safetensors examples/port_compression/port.py:build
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
    """Written by hand. `rule` is a Cell, or by mistake its `construct`."""

    def __init__(self, rule):
        super().__init__()
        self.rule = rule
        self.register_buffer("bound", ms.Tensor([0.11], ms.float32))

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
    # MindSpore's default.
    model.scales[0] = nn.Conv2d(8, 8, 3, pad_mode="pad", padding=1)


def another_padding(model):
    # MindSpore's default, "same", gives the right shape, and pads only one side when the stride is 2.
    model.encoder[2] = nn.Conv2d(8, 8, 3, 2, has_bias=True)


def another_epsilon(model):
    model.encoder[3] = nn.BatchNorm2d(8, eps=1e-3)


def no_rounding(model):
    model.quantise = lambda y: y


# Each fault, and the layer that it belongs to. The model's own name is empty.
FAULTS = {
    bprop_reads_out: "gaussian.scale_bound",
    construct_skips_bprop: "gaussian.scale_bound",
    gdn_drops_its_bias: "decoder.1",
    convolution_drops_its_bias: "scales.0",
    another_padding: "encoder.2",
    another_epsilon: "encoder.3",
    no_rounding: "",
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
        (error,) = (finding for finding in report.findings if finding.severity == "error")
        assert report.first == layer
        print(f"\n{fault.__name__}: {error.code} at {error.where}\n  {error.message}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "reference.safetensors")
