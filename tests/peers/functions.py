"""The autograd Functions that the four peers train with, and arguments for those that need some."""

import importlib
import warnings

import torch


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


X = randn(3, 4)
SPIKES = (randn(5, 2, 3) > 0.3).float()
BOUNDS = (X, torch.tensor(-1.0), torch.tensor(1.5))


def _by_signature(names):
    return dict.fromkeys(names.split(), ())


# Module -> name -> examples, or () where the signature is enough.
_EXAMPLES = {
    "snntorch.surrogate": {
        "StraightThroughEstimator": (),
        "Triangular": (),
        "FastSigmoid": (),
        "ATan": (),
        "Heaviside": (),
        "Sigmoid": (X, 25),
        "SpikeRateEscape": (),
        "StochasticSpikeOperator": (),
        "LeakySpikeOperator": (),
        "SparseFastSigmoid": (),
        "CustomSurrogate": (X, lambda x, dy, spikes: dy / (1 + x * x)),
    },
    "snntorch.functional.quant": {"StateQuant": (X.clone().requires_grad_(), torch.linspace(-1, 1, 5))},
    "snntorch.functional.loss": {
        "SpikeTime.FirstSpike": (SPIKES,),
        "SpikeTime.MultiSpike": (SPIKES, 2),
        "SpikeTime.Tolerance": (X.clone().requires_grad_(), X.flip(0), 0.5),
    },
    "snntorch._neurons.leakyparallel": {"LeakyParallel.ATan": ()},
    "snntorch._neurons.leakykernel": {"LeakyKernel.ATan": ()},
    "spikingjelly._ops.surrogate": {"_SurrogateSpike": (X, 4.0, 0)},
    "spikingjelly.activation_based.surrogate": _by_signature(
        "piecewise_quadratic piecewise_exp sigmoid soft_sign super_spike atan nonzero_sign_log_abs "
        "erf piecewise_leaky_relu squarewave_fourier_series s2nn q_pseudo_spike leaky_k_relu "
        "fake_numerical_gradient log_tailed_relu deterministic_pass poisson_pass rect"
    ),
    "spikingjelly.activation_based.quantize": _by_signature(
        "RoundATGF CeilATGF FloorATGF ClampATGF StepQuantizeATGF MultiLevelSpikeCountATGF KBitQuantizeATGF"
    ),
    "spikingjelly.activation_based.model.spike_dhs": {"dSpike": ()},
    "spikingjelly.activation_based.layer.online_learning": {"ReplaceforGrad": ()},
    "spikingjelly.activation_based.lava_exchange": {
        "LeakyIntegratorStep": (X, torch.tensor(1024.0), X.flip(0), 4096)
    },
    "spikingjelly.activation_based.memopt.checkpointing": {"_GradientToken": ()},
    "spikingjelly.activation_based.neuron.dsr": {
        "DSRIFNode.DSRIFFunction": (randn(4, 2, 3), 4, torch.tensor(1.0)),
        "DSRLIFNode.DSRLIFFunction": (randn(4, 2, 3), 4, torch.tensor(1.0), 2.0),
    },
    "brevitas.ops.autograd_ste_ops": {
        **_by_signature(
            "ScalarClampSteFn ScalarClampMinSteFn TensorClampSteFn RoundToZeroSteFn DPURoundSteFn "
            "CeilSteFn FloorSteFn BinarySignSteFn TernarySignSteFn RoundSteFn AbsBinarySignGradFn"
        ),
        "InplaceTensorClampSteFn": BOUNDS,
    },
    "compressai.ops.bound_ops": {"LowerBoundFunction": ()},
    "compressai.layers.layers": {"QReLU": (X, 8, 100)},
}


def _load():
    # The peers use `torch.jit.script`, which is deprecated.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module, named in _EXAMPLES.items():
            for name, examples in named.items():
                function = importlib.import_module(module)
                for part in name.split("."):
                    function = getattr(function, part)
                yield f"{module.partition('.')[0]}.{name}", (function, examples)
        rounding = importlib.import_module("brevitas.core.function_wrapper.stochastic_round")
        yield "brevitas.StochasticRoundSteFn", (rounding.stochastic_round_ste_fn(None), ())


FUNCTIONS = dict(_load())
