"""Forward plus backward of a leaky integrate-and-fire neuron that a user wrote, against every other way.

It needs SpikingJelly and snnTorch, so `make bench-scans` runs it in the peers' environment.
"""

import argparse
import math
import tracemalloc
from functools import partial

import torch

import gradsmith as gs
from benchmarks import timing
from benchmarks.cases import assert_fused, both_ways, reuse_memory

SIZES = {"4x256K": (4, 2**18), "32x32K": (32, 2**15), "100x8K": (100, 2**13), "1000x1K": (1000, 2**10)}
DECAY = 0.5
# Compiling takes about a second for each step.
MOST_UNROLLED = 32


@gs.scan
def neuron(x, v=gs.State(0.0)):
    h = DECAY * v + x
    spike = gs.ops.spike_atan(h - 1, fire_at_zero=True)
    return spike, h * (1 - spike)


def spikingjelly():
    from spikingjelly.activation_based import neuron, surrogate

    node = neuron.LIFNode(1 / (1 - DECAY), False, surrogate_function=surrogate.ATan(), step_mode="m")

    def run(x):
        node.reset()
        return node(x)

    return run


def snntorch():
    """It detaches its reset, so its gradient is another, and a little cheaper."""
    import snntorch

    leaky = snntorch.Leaky(DECAY, reset_mechanism="zero")

    def run(x):
        leaky.reset_mem()
        return torch.stack([leaky(step)[0] for step in x.unbind()])

    return run


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess >= 0).float()

    @staticmethod
    def backward(ctx, dy):
        return dy / (1 + (math.pi * ctx.saved_tensors[0]) ** 2)


def loop(x):
    v, spikes = 0.0, []
    for step in x.unbind():
        h = DECAY * v + step
        spikes.append(Spike.apply(h - 1))
        v = h * (1 - spikes[-1])
    return torch.stack(spikes)


def lax_scan(x, dy):
    """Two programs, as there is a network between forward and backward in real use."""
    import jax

    @jax.custom_jvp
    def spike(excess):
        return (excess >= 0).astype(excess.dtype)

    spike.defjvp(lambda given, moved: (spike(*given), moved[0] / (1 + (math.pi * given[0]) ** 2)))

    def step(v, x):
        h = DECAY * v + x
        fired = spike(h - 1)
        return h * (1 - fired), fired

    forward = jax.jit(partial(jax.vjp, lambda x: jax.lax.scan(step, jax.numpy.zeros_like(x[0]), x)[1]))
    backward = jax.jit(lambda pullback, dy: pullback(dy))
    x, dy = (jax.numpy.asarray(tensor.detach().numpy()) for tensor in (x, dy))

    def run():
        y, pullback = forward(x)
        return jax.block_until_ready((y, *backward(pullback, dy)))

    return run


def contenders(shape, peers):
    random = torch.Generator().manual_seed(0)
    # Whole sixteenths, so that contenders that round in another order spike alike.
    x = (torch.randint(24, shape, generator=random) / 16 + 1 / 64).requires_grad_()
    dy = torch.randn(shape, generator=random)
    last = x.detach().T.contiguous().requires_grad_()
    makers = {
        "SpikingJelly": lambda: both_ways(spikingjelly(), [x], dy),
        "snnTorch": lambda: both_ways(snntorch(), [x], dy),
        "compile": lambda: both_ways(torch.compile(loop, fullgraph=True, dynamic=False), [x], dy),
        "lax.scan": lambda: lax_scan(x, dy),
        "relu": lambda: both_ways(torch.relu, [x], dy),
        "time last": lambda: both_ways(partial(neuron, axis=-1), [last], dy.T.contiguous()),
    }
    found = {"gradsmith": both_ways(neuron, [x], dy)}
    assert_fused(found["gradsmith"])
    found.update({peer: makers[peer]() for peer in peers if peer != "compile" or shape[0] <= MOST_UNROLLED})
    expected = [tensor.detach().numpy() for tensor in found["gradsmith"]()]
    for peer in found.keys() & {"SpikingJelly", "snnTorch", "compile", "lax.scan"}:
        actual = [one.detach().numpy() if torch.is_tensor(one) else one for one in found[peer]()]
        count = 1 if peer == "snnTorch" else 2
        timing.assert_agree({"gradsmith": expected[:count], peer: actual[:count]})
    return found


def scratch_share(function, shape):
    """Kernels take scratch memory from Python's allocator, and torch does not take its tensors from there."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (4 * math.prod(shape))


def main():
    peers = ("SpikingJelly", "snnTorch", "compile", "lax.scan", "relu", "time last")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    arguments = parser.parse_args()
    reuse_memory()
    rows = []
    for size in arguments.sizes:
        functions = contenders(SIZES[size], arguments.peers)
        timings = timing.measure(functions, rounds=9)
        ours = timings["gradsmith"]
        if libraries := [timings[one] for one in ("SpikingJelly", "snnTorch") if one in timings]:
            timing.headline(f"A neuron, {size}, against SpikingJelly or snnTorch", min(libraries), ours)
        ratios = [
            f"{timings[one].median / ours.median:.2f}" if one in timings else "" for one in arguments.peers
        ]
        rows.append([size, ours, *ratios, f"{scratch_share(functions['gradsmith'], SIZES[size]):.2f}"])
    columns = ["steps x neurons", "gradsmith", *arguments.peers, "scratch / input"]
    timing.show("float32: each peer's time over gradsmith's", columns, rows)


if __name__ == "__main__":
    main()
