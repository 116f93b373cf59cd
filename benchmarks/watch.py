"""What `gs.watch` costs: a step of DistilBERT against a plain one, and the time a call as calls multiply.

pip install -r requirements/examples.txt
python -m benchmarks.watch [distilbert | calls]
"""

import gc
import statistics
import sys
import timeit
from functools import partial

import torch
from torch import nn

import gradsmith as gs
from benchmarks import timing

# Each batch's shape, and how many rounds to time it for.
BATCHES = {(1, 32): 11, (4, 128): 3}
CALLS = (100, 1_000, 10_000, 100_000)


def watched(model, step):
    with gs.watch(model) as run:
        result = step()
    run.assert_ok()
    return result


def distilbert():
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased").train()

    def step(tokens):
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(tokens).last_hidden_state.square().mean()
        loss.backward()
        return loss.item(), model.embeddings.LayerNorm.weight.grad.numpy()

    rows = []
    for shape, rounds in BATCHES.items():
        plain = partial(step, torch.randint(1000, 20_000, shape))
        contenders = {"plain": plain, "watched": partial(watched, model, plain)}
        timing.assert_agree({name: contender() for name, contender in contenders.items()}, rtol=0, atol=0)
        times = timing.measure(contenders, rounds=rounds)
        ratio = times["watched"].median / times["plain"].median
        rows.append((f"{shape[0]} x {shape[1]}", times["plain"], times["watched"], f"{ratio:.2f}"))
    timing.show("Forward and backward of DistilBERT", ("tokens", "plain", "watched", "ratio"), rows)


def calls():
    cell, x = nn.RNNCell(8, 8), torch.randn(4, 8)

    def step(count):
        # A loss at every step keeps the gradients from fading into denormals, which are slow.
        state, loss = torch.zeros(4, 8), 0
        for _ in range(count):
            state = cell(x, state)
            loss = loss + state.sum()
        loss.backward()

    rows = []
    for count in CALLS:
        # With the garbage collector on, since its work grows with what a run keeps.
        timer = timeit.Timer(partial(watched, cell, partial(step, count)), gc.enable)
        took = statistics.median(timer.repeat(repeat=max(1, 3_000 // count), number=1))
        rows.append((f"{count:,}", f"{took:.2f} s", f"{took / count * 1e6:.0f} us"))
    timing.show("A watched step of a recurrent cell", ("calls", "step", "a call"), rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("distilbert", "calls"):
        {"distilbert": distilbert, "calls": calls}[name]()
