"""A training step of published models before and after `gs.fuse`. Run it in the peers' environment.

python -m benchmarks.fuse [brevitas] [compile] [calibration] [compressai] [transformer]
"""

import copy
import math
import sys
import time

import torch
from torch import nn

import gradsmith as gs
import tests.peers.conftest  # noqa: F401  (lets CompressAI import)
from benchmarks import timing
from benchmarks.cases import assert_fused, reuse_memory

BATCH, WIDTH, SIDE = 32, 32, 32


def conv_net(bits=None, calibration_steps=300):
    """Two convolutions, with Brevitas's quantisers on their weights and activations if there are `bits`."""
    from brevitas import nn as qnn

    torch.manual_seed(0)
    layers = []
    for inputs in (3, WIDTH):
        if bits:
            layers.append(qnn.QuantConv2d(inputs, WIDTH, 3, padding=1, bias=False, weight_bit_width=bits))
            layers.append(qnn.QuantReLU(bit_width=bits, collect_stats_steps=calibration_steps))
        else:
            layers += [nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10))


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        variance = x.float().pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-6)).to(x.dtype)


class GELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = RMSNorm(width), nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = nn.Sequential(
            RMSNorm(width), nn.Linear(width, 4 * width), GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(x)


def stepper(net, x, loss_of, rate=0.0):
    # A rate of 0 keeps every step's work the same.
    optimiser = torch.optim.SGD(net.parameters(), rate)

    def step():
        optimiser.zero_grad()
        (loss := loss_of(net(x))).backward()
        optimiser.step()
        return loss.item()

    return step


def compare(title, net, x, loss_of, others=None):
    fused = copy.deepcopy(net)
    start = time.perf_counter()
    report = gs.fuse(fused, x)
    print(f"{report}\n`gs.fuse` took {time.perf_counter() - start:.1f} s.")
    nets = {"as published": net, "gs.fuse": fused, **(others or {})}
    steps = {name: stepper(one, x, loss_of) for name, one in nets.items()}
    losses = {}
    for name in ("as published", "gs.fuse"):
        # Past a calibration of 2 steps.
        for _ in range(4):
            torch.manual_seed(0)
            losses[name] = [steps[name]()]
    timing.assert_agree(losses)
    assert_fused(steps["gs.fuse"])
    timings = timing.measure(steps, rounds=15)
    timing.headline(f"gs.fuse on {title}", timings["as published"], timings["gs.fuse"])
    rows = [
        [name, one, f"{timings['as published'].median / one.median:.2f}"] for name, one in timings.items()
    ]
    timing.show(f"One training step of {title}", ["model", "time", "speed-up"], rows)


def images(side=SIDE):
    torch.manual_seed(1)
    labels = torch.randint(10, (BATCH,))
    pixels = torch.randn(BATCH, 3, side, side) + torch.randn(10, 3, 1, 1)[labels]
    return pixels, lambda logits: nn.functional.cross_entropy(logits, labels)


def brevitas(compiled=False):
    others = {"in floats": conv_net()}
    if compiled:
        others["torch.compile"] = torch.compile(conv_net(4, 2))
    compare("a 4-bit Brevitas conv net, once calibrated", conv_net(4, 2), *images(), others)


def calibration():
    x, loss_of = images(8)
    nets = conv_net(4), conv_net(4)
    assert gs.fuse(nets[1], x).names
    steps = [stepper(net, x, loss_of, 0.05) for net in nets]
    losses = torch.tensor([[step() for step in steps] for _ in range(400)])
    rows = [[at + 1, *(f"{loss:.4f}" for loss in losses[at])] for at in (0, 99, 199, 299, 301, 399)]
    timing.show("The loss through 300 steps of calibration", ["step", "as published", "gs.fuse"], rows)
    torch.testing.assert_close(*losses.T, rtol=0.05, atol=0.02)
    print(f"The largest difference is {(losses[:, 0] - losses[:, 1]).abs().max():.1e}.")


def compressai():
    from compressai.models import ScaleHyperprior

    def loss_of(result):
        return result["x_hat"].square().mean() - sum(
            one.log().mean() for one in result["likelihoods"].values()
        )

    torch.manual_seed(0)
    compare("CompressAI's ScaleHyperprior", ScaleHyperprior(32, 48), torch.rand(4, 3, 128, 128), loss_of)


def transformer():
    torch.manual_seed(0)
    net = nn.Sequential(Block(128), Block(128), RMSNorm(128))
    compare("a transformer", net, torch.randn(8, 128, 128), lambda y: y.tanh().square().mean())


PARTS = {
    "brevitas": brevitas,
    "compile": lambda: brevitas(compiled=True),
    "calibration": calibration,
    "compressai": compressai,
    "transformer": transformer,
}

if __name__ == "__main__":
    reuse_memory()
    for part in sys.argv[1:] or list(PARTS)[1:]:
        PARTS[part]()
