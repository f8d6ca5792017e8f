"""Launches the kernels of the fused ops."""
