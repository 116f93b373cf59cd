"""scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI), split alike for every example."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load():
    """Training images and labels, then the held-out fifth. Images are float32, (n, 1, 8, 8), in [-1, 1]."""
    digits = load_digits()
    images = (digits.images[:, None] / 8 - 1).astype(np.float32)
    x, held_x, y, held_y = train_test_split(
        images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    return x, y, held_x, held_y


def batches(count, size, epochs):
    """For each step, the indexes of one whole batch."""
    random = np.random.default_rng(0)
    orders = (random.permutation(count)[: count - count % size] for _ in range(epochs))
    return [batch for order in orders for batch in order.reshape(-1, size)]
