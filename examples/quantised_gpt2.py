"""Fine-tunes DistilGPT2 for a few steps with MXFP4 weights and 8-bit activations, saves it, and reloads it.

    pip install -r requirements/examples.txt
    python examples/quantised_gpt2.py

The model is distilbert/distilgpt2 (Hugging Face, Apache-2.0), downloaded on first use.
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import gradsmith as gs

NAME, STEPS = "distilbert/distilgpt2", 4
TEXT = "A quantised model keeps its weights in full precision, and rounds them each time that it uses them."


class ByColumns(gs.torch.Layer):
    """GPT-2 stores a weight as (inputs, outputs), and a block of MXFP4 runs along the inputs."""

    def forward(self, weight):
        return super().forward(weight.t()).t()


def quantise(model):
    # GPT-2's linear layers are of this class. Its embedding, and the head that is tied to it, stay in floats.
    return gs.torch.attach(
        model, Conv1D, weight=lambda module: ByColumns(gs.ops.mx_quantize), input=gs.ops.absmax_quantize
    )


@torch.no_grad()
def loss_of(model, tokens):
    return model.eval()(tokens, labels=tokens).loss.item()


def main():
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(NAME)
    print(f"Loss in floats: {loss_of(model, tokens):.4f}")
    print(f"With {len(quantise(model).names)} layers quantised: {loss_of(model, tokens):.4f}")

    torch.manual_seed(0)
    optimiser = torch.optim.AdamW(model.transformer.h.parameters(), 1e-4, fused=True)
    model.train()
    for _ in range(STEPS):
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
    print(f"After {STEPS} steps: {(tuned := loss_of(model, tokens)):.4f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        reloaded = AutoModelForCausalLM.from_pretrained(folder)
        quantise(reloaded)
        print(f"Saved and reloaded: {(again := loss_of(reloaded, tokens)):.4f}")
    assert again == tuned


if __name__ == "__main__":
    main()
