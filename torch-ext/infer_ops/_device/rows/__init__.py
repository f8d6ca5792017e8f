"""Kernels that move rows between tensors."""
