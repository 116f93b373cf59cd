"""Fused CPU kernels, compiled with LLVM."""
