"""Models of the peers, each with an input, and their surrogate modules."""

import inspect
import warnings

import torch
from torch import nn

# The peers use `torch.jit.script`, which is deprecated.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import brevitas.nn as qnn
    import snntorch
    from brevitas.core.function_wrapper import ops_ste, stochastic_round
    from brevitas.quant import SignedBinaryWeightPerTensorConst
    from compressai import layers, ops
    from compressai.models import ScaleHyperprior
    from spikingjelly.activation_based import neuron, surrogate


def hyperprior():
    return ScaleHyperprior(128, 192), torch.rand(1, 3, 64, 64)


def quantised():
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=4, return_quant_tensor=True),
        qnn.QuantConv2d(3, 32, 3, weight_bit_width=4),
        nn.BatchNorm2d(32),
        qnn.QuantReLU(bit_width=4),
        qnn.QuantConv2d(32, 32, 3, weight_bit_width=4),
        qnn.QuantReLU(bit_width=4),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        qnn.QuantLinear(512, 10, weight_bit_width=4),
    )
    return model, torch.randn(8, 3, 32, 32)


class Spiking(nn.Module):
    def __init__(self, threshold=1.0):
        super().__init__()
        self.fc1, self.lif1 = nn.Linear(64, 128), snntorch.Leaky(0.9, threshold, learn_beta=True)
        self.fc2, self.lif2 = nn.Linear(128, 10), snntorch.Leaky(0.9, 0.5)

    def forward(self, steps):
        first, second, total = self.lif1.init_leaky(), self.lif2.init_leaky(), 0
        for x in steps:
            spikes, first = self.lif1(self.fc1(x), first)
            spikes, second = self.lif2(self.fc2(spikes), second)
            total = total + spikes
        return total


def spiking():
    return Spiking(), (torch.rand(100, 16, 64) < 0.4).float()


def jelly():
    cells = [neuron.LIFNode(step_mode="m", v_threshold=0.3) for _ in range(2)]
    return nn.Sequential(nn.Linear(16, 32), cells[0], nn.Linear(32, 8), cells[1]), 3 * torch.randn(8, 4, 16)


def binary():
    layers = [qnn.QuantLinear(8, 8, weight_quant=SignedBinaryWeightPerTensorConst), qnn.QuantTanh()]
    return nn.Sequential(*layers), torch.randn(4, 8)


MODELS = {
    "binary brevitas": binary,
    "compressai": hyperprior,
    "brevitas": quantised,
    "snntorch": spiking,
    "spikingjelly": jelly,
}

_ARGUMENTS = {
    "ScalarClampMinSte": (0.5,),
    "ScalarClampSte": (-1.0, 1.5),
    "ScalarSignedClampMinSte": (0.5,),
    "LowerBound": (0.11,),
    "GDN": (4,),
    "MultiLevelSpikeCount": (4,),
    "Leaky": (0.9,),
}
_CLASSES = [
    *surrogate.SurrogateFunctionBase.__subclasses__(),
    *(one for _, one in inspect.getmembers(ops_ste, inspect.isclass) if one.__module__ == ops_ste.__name__),
    stochastic_round.StochasticRoundSte,
    ops.LowerBound,
    ops.NonNegativeParametrizer,
    layers.GDN,
    snntorch.Leaky,
]
MODULES = {
    f"{kind.__module__.partition('.')[0]}.{kind.__name__}": (kind, _ARGUMENTS.get(kind.__name__, ()))
    for kind in _CLASSES
}
