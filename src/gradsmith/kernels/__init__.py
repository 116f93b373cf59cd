"""Fused kernels. They see graphs and buffers, never a framework."""
