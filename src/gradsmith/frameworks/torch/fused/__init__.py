"""The fused path in PyTorch: plain tensors in plain eager mode, on CPU or Triton kernels."""
