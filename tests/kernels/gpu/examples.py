"""Ops that need each kind of kernel other than the elementwise one."""

import gradsmith as gs


@gs.scan
def neuron(x, decay, v=gs.State(0.0)):
    v = decay * v + x
    spike = gs.ops.spike_atan(v - 1)
    return spike, v * (1 - spike)


def normalised(axis=-1, group=None):
    @gs.op
    def normalise(x, weight):
        return x * weight * gs.rsqrt(gs.mean(x * x, axis, group=group) + 1e-6)

    return normalise


def quantised(axis=-1, group=None):
    @gs.op
    def quantise(x, levels):
        scale = gs.amax(abs(x), axis, group=group) / levels
        return gs.ops.round_ste(x / scale) * scale

    return quantise
