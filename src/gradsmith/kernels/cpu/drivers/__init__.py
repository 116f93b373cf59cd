"""Kernels that are more than one flat loop: they drive sweeps over scratch memory."""
