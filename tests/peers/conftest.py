"""Lets CompressAI and transformers import beside any build of torch."""

import importlib.metadata

import torch

# Both import torchvision for its transforms. Beside a CPU build of torch 2.13, PyPI's torchvision 0.28
# cannot load its CUDA extension, and then fails with "operator torchvision::nms does not exist". Nothing here
# calls those operators, so their names are enough.
if "+cpu" in torch.__version__ and "+cpu" not in importlib.metadata.version("torchvision"):
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
