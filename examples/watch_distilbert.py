"""Watches a training step of DistilBERT, then plants a NaN in one layer and lets `gs.watch` find it.

    pip install -r requirements/examples.txt
    python examples/watch_distilbert.py [run.html]

The model is distilbert/distilbert-base-uncased (Hugging Face, Apache-2.0), downloaded on first use.
"""

import math
import sys

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import gradsmith as gs

NAME = "distilbert/distilbert-base-uncased"
PLANTED = "distilbert.transformer.layer.3.ffn.lin1"
SENTENCES = ["The gradient flows back through every layer.", "One bad weight spoils the whole step."]


def step(model, batch):
    torch.manual_seed(0)  # the same dropout every time
    model.zero_grad()
    loss = model(**batch, labels=batch["input_ids"]).loss
    loss.backward()
    return loss


def verify(run, model, batch, watched_loss):
    """Repeats the step with ordinary hooks, and compares every figure with torch's own, in float64."""
    results = {}

    def keep(module, args, result):
        if isinstance(result, torch.Tensor):
            result.retain_grad()
            results[module] = result

    modules = dict(model.named_modules())
    handles = [module.register_forward_hook(keep) for module in modules.values()]
    assert torch.equal(step(model, batch), watched_loss)
    for handle in handles:
        handle.remove()
    pairs = []
    for call in run.calls:
        if (result := results.get(modules[call.name])) is not None:
            pairs += [(call.outputs["0"], result), (call.output_grads["0"], result.grad)]
    for name, parameter in model.named_parameters():
        pairs += [(run.parameters[name], parameter), (run.parameters[name].grad, parameter.grad)]
    worst = max(difference(figures, tensor.detach().double()) for figures, tensor in pairs)
    assert worst < 1e-5, worst
    print(f"The figures of {len(pairs)} tensors match ones computed directly, to {worst:.0e}.")


def difference(figures, tensor):
    assert (figures.min, figures.max, figures.zeros) == (tensor.min(), tensor.max(), (tensor == 0).sum())
    typical = tensor.square().mean().sqrt()
    errors = figures.mean - tensor.mean(), figures.std - tensor.std(correction=0)
    return float(max(*(abs(error) / typical for error in errors), abs(figures.norm / tensor.norm() - 1)))


def main():
    model = AutoModelForMaskedLM.from_pretrained(NAME).train()
    batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")

    with gs.watch(model) as run:
        loss = step(model, batch)
    run.assert_ok(strict=True)
    verify(run, model, batch, loss)
    if len(sys.argv) > 1:
        run.save(sys.argv[1])

    model.get_submodule(PLANTED).weight.data[7, 7] = math.nan
    with gs.watch(model) as run:
        step(model, batch)
    assert [finding.where for finding in run.findings] == [PLANTED]
    print(run.findings[0])


if __name__ == "__main__":
    main()
