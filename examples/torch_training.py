"""The PyTorch examples' training loop."""

import digits
import torch
from rich.progress import track

BATCH = 64


def step(net, optimiser, images, labels):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(net(images), labels, label_smoothing=0.1).backward()
    optimiser.step()


def train_and_score(net, epochs, rate):
    images, labels, held_images, held_labels = map(torch.from_numpy, digits.load())
    batches = digits.batches(len(images), BATCH, epochs)
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches))
    for batch in track(batches, description="Training"):
        step(net, optimiser, images[batch], labels[batch])
        schedule.step()
    with torch.no_grad():
        right = (net.eval()(held_images).argmax(1) == held_labels).sum().item()
    print(f"Accuracy on {len(held_labels)} held-out digits: {right / len(held_labels):.1%}")
