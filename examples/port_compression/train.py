"""Takes the port all the way, and then trains it for ten steps beside the reference.

gradsmith record examples/port_compression/reference.py:build -o reference.safetensors
gradsmith diff reference.safetensors examples/port_compression/port.py:build --strict
gradsmith convert reference.safetensors examples/port_compression/port.py:build -o codec.ckpt
gradsmith diff reference.safetensors examples/port_compression/port.py:loaded --no-lend --strict
python -m examples.port_compression.train codec.ckpt
"""

import sys

import mindspore as ms
import numpy as np
import torch

from examples.port_compression import port, reference

RATE, STEPS = 2e-3, 10


def loss_of(result, images):
    """Bits for each pixel, plus the weighted squared error."""
    return result["bits"] / images[:, 0].numel() + 20 * ((result["image"] - images) ** 2).mean()


def in_torch(batches):
    model, _ = reference.build()
    optimiser = torch.optim.Adam(model.parameters(), RATE)
    for images in map(torch.from_numpy, batches):
        optimiser.zero_grad()
        (loss := loss_of(model(images), images)).backward()
        optimiser.step()
        yield loss.item()


def in_mindspore(batches, checkpoint):
    model = port.loaded(checkpoint).set_train()
    optimiser = ms.nn.Adam(model.trainable_params(), RATE)
    step = ms.value_and_grad(lambda images: loss_of(model(images), images), None, optimiser.parameters)
    for images in map(ms.Tensor, batches):
        loss, gradients = step(images)
        optimiser(gradients)
        yield float(loss)


def main(checkpoint):
    """Each side draws its own noise, so the losses are close and not equal."""
    coarse = np.random.default_rng(0).random((STEPS, 16, 3, 4, 4), np.float32)
    batches = coarse.repeat(8, -1).repeat(8, -2)
    losses = list(zip(in_torch(batches), in_mindspore(batches, checkpoint), strict=True))
    print("step   torch  MindSpore")
    for step, (theirs, ours) in enumerate(losses, 1):
        print(f"{step:4} {theirs:7.3f} {ours:10.3f}")
    return losses


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "codec.ckpt")
